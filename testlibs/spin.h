/* A loop that the compiler cannot shorten, and a way to make it last a given time. */
#ifndef SPIN_H
#define SPIN_H

#include <stdlib.h>
#include <time.h>

#define SPIN(turns, x)                                                         \
  for (unsigned long turn = 0; turn < (turns); turn++) {                       \
    (x) = (x) * 1664525u + 1013904223u;                                        \
    __asm__ volatile("" : "+r"(x));                                            \
  }

/* Keeps a function whole and every call to it real. The alignment gives it a
   counter of its own in ld.so. */
#ifdef __clang__
#define APART __attribute__((noinline, aligned(64)))
#else
#define APART __attribute__((noipa, aligned(64)))
#endif

/* The turns that take the seconds in the first argument, or else `seconds`. */
static inline unsigned long turns_for(int argc, char **argv, double seconds) {
  const unsigned long trial = 4000000;
  double fastest = 1e9;
  unsigned x = 1;
  for (int attempt = 0; attempt < 3; attempt++) {
    struct timespec start, end;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    SPIN(trial, x)
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
    double took = (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) / 1e9;
    fastest = took < fastest ? took : fastest;
  }
  return (argc > 1 ? atof(argv[1]) : seconds) / fastest * trial;
}

#endif
