/* A library whose time is in libc and the kernel: a quarter under x1, the rest under x2.
   Build it with -DBY_CLOCK. */
#include <unistd.h>

#include "spin.h"

APART unsigned ask(unsigned long turns) {
  unsigned sum = 0;
  REPEAT(turns, 500)
    sum += getppid();
  return sum;
}

APART unsigned x1(unsigned long turns) { return ask(turns / 4) + 1; }

APART unsigned x2(unsigned long turns) { return ask(turns / 4 * 3) + 1; }
