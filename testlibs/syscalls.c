/* A library whose time is in libc and the kernel: a quarter under x1, the rest under x2. */
#include <unistd.h>

#include "spin.h"

APART unsigned ask(unsigned long calls) {
  unsigned sum = 0;
  while (calls--)
    sum += getppid();
  return sum;
}

APART unsigned x1(unsigned long turns) { return ask(turns / 1000) + 1; }

APART unsigned x2(unsigned long turns) { return ask(3 * (turns / 1000)) + 1; }
