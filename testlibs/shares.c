/* Call counts give each caller of `work` a half. The truth is a tenth and nine tenths. */
#include "spin.h"

APART unsigned work(unsigned long turns) {
  unsigned x = 1;
  SPIN(turns, x)
  return x;
}

APART unsigned cheap(unsigned long turns) { return work(turns / 10) + 1; }

APART unsigned costly(unsigned long turns, int depth) {
  unsigned x = depth ? costly(turns, depth - 1) : work(turns / 10 * 9);
  __asm__ volatile("" : "+r"(x));
  return x;
}

APART unsigned run(unsigned long turns) { return cheap(turns) + costly(turns, 3); }
