/* Compiled twice under two file names, to give two static functions of one name. */
#include "spin.h"

APART static unsigned helper(unsigned long turns) {
  unsigned x = 1;
  SPIN(turns, x)
  return x;
}

APART unsigned ENTRY(unsigned long turns) { return helper(turns) + 1; }
