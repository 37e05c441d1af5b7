/* All of run's time is in code inlined into it, two levels deep. */
#include "spin.h"

#define INLINE static inline __attribute__((always_inline))

INLINE unsigned scramble(unsigned x) {
  x = x * 1664525u + 1013904223u; /* the hot line */
  __asm__ volatile("" : "+r"(x));
  return x ^ (x >> 7);
}

INLINE unsigned mix(unsigned x) { return scramble(scramble(x) + 1) + 3; }

/* Calling it gives the library a PLT, without which ld.so would not profile it. */
APART unsigned seed(void) { return 1; }

APART unsigned run(unsigned long turns) {
  unsigned x = seed();
  for (unsigned long turn = 0; turn < turns / 4; turn++)
    x = mix(x);
  return x;
}
