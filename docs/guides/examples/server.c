/* A server that makes up its own requests. Now and then one of them has to sweep the cache. */
#include <stdlib.h>
#include <unistd.h>

#define SLOTS (1 << 22)

static unsigned ages[SLOTS];

__attribute__((noipa)) static void sweep_cache(void) {
  for (unsigned slot = 0; slot < SLOTS; slot++)
    ages[slot] = ages[slot] * 7 / 9;
}

__attribute__((noipa)) unsigned handle_request(unsigned id) {
  if (id % 500 == 0)
    sweep_cache();
  return ++ages[rand() % SLOTS];
}

int main(void) {
  for (unsigned id = 1; id < 200000; id++) {
    handle_request(id);
    usleep(100);
  }
}
