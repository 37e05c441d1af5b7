/* A library that fills a table when it is loaded, whether or not the program needs it. */
#define LIMIT 10000000

static char is_composite[LIMIT];

__attribute__((constructor)) static void build_sieve(void) {
  for (long factor = 2; factor * factor < LIMIT; factor++)
    for (long n = factor * factor; !is_composite[factor] && n < LIMIT; n += factor)
      is_composite[n] = 1;
}

int is_prime(long n) { return n > 1 && n < LIMIT && !is_composite[n]; }
