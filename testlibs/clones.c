/* At -O3 the hot code here is in clones, right beside a getter that runs once and a
   function that never does. */
#include "spin.h"

struct job {
  unsigned long turns;
  unsigned seed;
  char unused[64];
};

unsigned setting = 1;

APART unsigned get_setting(void) { return setting; }

APART unsigned never_called(void) { return setting + 1; }

/* Becomes grind.isra.0, which takes the two fields instead of the pointer. */
__attribute__((noinline)) static unsigned grind(const struct job *job) {
  unsigned x = job->seed;
  SPIN(job->turns, x)
  return x;
}

/* Becomes polish.constprop.0, with `step` fixed. */
__attribute__((noinline)) static unsigned polish(unsigned long turns, unsigned step) {
  unsigned x = step;
  SPIN(turns, x)
  return x * step;
}

__attribute__((cold, noipa)) static void complain(void) { setting++; }

/* The unlikely branch becomes recover.cold. */
APART static unsigned recover(unsigned long turns, unsigned x) {
  if (turns > 1) {
    complain();
    SPIN(turns, x)
    complain();
  }
  return x + 1;
}

APART unsigned run(unsigned long turns) {
  struct job job = {turns * 6 / 10, get_setting(), {0}};
  return grind(&job) + polish(turns / 5, 7) + recover(turns / 5, setting);
}
