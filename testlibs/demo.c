/* libdemo: x1 makes 100 calls and x2 makes 1,000, for 40% and 60% of the time. */
#include "spin.h"

APART unsigned consumeCpu1(unsigned long turns) {
  unsigned x = 1;
  SPIN(turns, x)
  return x;
}

APART unsigned consumeCpu2(unsigned long turns) {
  unsigned x = 2;
  SPIN(turns, x)
  return x;
}

APART unsigned x1(unsigned long turns) {
  unsigned sum = 0;
  for (int call = 0; call < 100; call++)
    sum += consumeCpu1(turns / 250);
  return sum;
}

APART unsigned x2(unsigned long turns) {
  unsigned sum = 0;
  for (int call = 0; call < 1000; call++)
    sum += consumeCpu2(turns / 1667);
  return sum;
}
