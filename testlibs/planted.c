/* `run` splits its time 60 to 30 to 10. `run_and_sleep` computes, and then sleeps twice as long.
   Build it with -DBY_CLOCK. */
#include "spin.h"

#define BURNER(name)                                                           \
  APART unsigned name(unsigned long turns) {                                   \
    unsigned x = 1;                                                            \
    SPIN(turns, x)                                                             \
    return x;                                                                  \
  }

BURNER(sixty)
BURNER(thirty)
BURNER(ten)
BURNER(compute)

APART unsigned run(unsigned long turns) {
  return sixty(turns / 10 * 6) + thirty(turns / 10 * 3) + ten(turns / 10);
}

APART unsigned rest(unsigned long nanoseconds) {
  struct timespec span = {nanoseconds / 1000000000, nanoseconds % 1000000000};
  return nanosleep(&span, NULL) + 1;
}

APART unsigned run_and_sleep(unsigned long turns) { return compute(turns) + rest(2 * turns); }
