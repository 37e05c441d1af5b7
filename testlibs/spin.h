/* A loop that the compiler cannot shorten, and a way to make it last a given time. */
#ifndef SPIN_H
#define SPIN_H

#include <stdlib.h>
#include <time.h>

/* With BY_CLOCK a turn is a nanosecond of the thread's CPU time, so that shares of time do not
   depend on the machine's speed, which drifts. Reading that clock is a system call, in which the
   scheduler likes to switch threads. So it is read only when the wall clock, which is never slower,
   says that the time may be up. That one is read after so many passes, and less often while much
   time is left. */
#ifdef BY_CLOCK
static inline __attribute__((always_inline)) long nanoseconds_on(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000ul + now.tv_nsec;
}
#define UNTIL_AFTER(span, clock, left)                                         \
  for (long end = nanoseconds_on(clock) + (span), left; (left = end - nanoseconds_on(clock)) > 0;)
#define REPEAT(turns, passes)                                                  \
  UNTIL_AFTER(turns, CLOCK_THREAD_CPUTIME_ID, cpu_left)                        \
  UNTIL_AFTER(cpu_left, CLOCK_MONOTONIC, left)                                 \
  for (long pass = (passes) * (1 + (left >> 21)); pass > 0; pass--)
#else
#define REPEAT(turns, passes) for (unsigned long turn = 0; turn < (turns); turn++)
#endif

#define SPIN(turns, x)                                                         \
  REPEAT(turns, 50000) {                                                       \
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
#ifdef BY_CLOCK
  return (argc > 1 ? atof(argv[1]) : seconds) * 1e9;
#endif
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
