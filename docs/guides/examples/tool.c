/* Exits with 0 if its argument is a prime, or if it has none. */
#include <stdlib.h>

int is_prime(long n);

int main(int argc, char **argv) { return argc > 1 && !is_prime(atol(argv[1])); }
