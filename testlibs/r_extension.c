/* For R's .C("spin", 0L), which calls `kernel` ten times. */
#include "spin.h"

APART unsigned kernel(unsigned long turns) {
  unsigned x = 1;
  SPIN(turns, x)
  return x;
}

APART void spin(int *sum) {
  unsigned long turns = turns_for(0, NULL, 0.05);
  for (int call = 0; call < 10; call++)
    *sum += kernel(turns) & 0xff;
}
