/* A call graph with a cycle, self-recursion and a shared leaf. Build at -O1 or lower. */
#include "spin.h"

APART unsigned leaf(unsigned long turns) {
  unsigned x = 1;
  SPIN(turns, x)
  return x;
}

unsigned pong(unsigned long turns, int depth);

APART unsigned ping(unsigned long turns, int depth) {
  unsigned x = 2;
  SPIN(turns, x)
  return x + (depth ? pong(turns, depth - 1) : 0);
}

APART unsigned pong(unsigned long turns, int depth) {
  return leaf(turns) + (depth ? ping(turns, depth - 1) : 0);
}

APART unsigned recurse(unsigned long turns, int depth) {
  return (depth ? recurse(turns, depth - 1) : 0) + leaf(turns);
}

APART unsigned run(unsigned long turns) {
  turns /= 16;
  return ping(turns, 4) + ping(turns, 2) + pong(turns, 1) + recurse(turns, 4) + leaf(turns);
}
