/* Every kind of call, a known number of times. `exercise` makes them; counted_main.c does the rest. */
#include <execinfo.h>
#include <setjmp.h>
#include <stdlib.h>

#include "spin.h"

#define OPAQUE(x) __asm__ volatile("" : "+r"(x))
/* Without the alignment of APART, so that functions lie as they usually do. */
#ifdef __clang__
#define WHOLE __attribute__((noinline))
#else
#define WHOLE __attribute__((noipa))
#endif
#define TIMES(n) for (volatile int turn = 0; turn < (n); turn++)

static volatile int sink;

WHOLE int exported(int x) { return x + sink; }
WHOLE static int private(int x) { return x * 3 + sink; }
WHOLE __attribute__((visibility("hidden"))) int hidden(int x) { return x * 5 + sink; }
WHOLE void empty(void) { __asm__ volatile(""); }
WHOLE int interposed(int x) { return x * 9 + sink; }

WHOLE static int pointed_to(int x) { return x * 7 + sink; }
static int (*volatile pointer)(int) = pointed_to;

WHOLE static int jumped_to(int x) { return x * 11 + sink; }
WHOLE int jumped_to_by_plt(int x) { return x * 13 + sink; }
WHOLE static int jumper(int x) { return jumped_to(x + 1); }
WHOLE static int plt_jumper(int x) { return jumped_to_by_plt(x + 1); }
WHOLE static int pointer_jumper(int x, int (*to)(int)) { return to(x); }
WHOLE static int branching_jumper(int x) { return x & 1 ? jumped_to(x) : x; }

WHOLE int recursive(int depth) {
  int below = depth ? recursive(depth - 1) : 0;
  OPAQUE(below);
  return below + 1;
}

WHOLE static const char *looping(const volatile char *text) {
  while (*text++)
    ;
  return (const char *)text;
}

WHOLE __attribute__((cold)) static void rarely(void) { sink++; }
WHOLE int with_cold_part(int x) {
  if (__builtin_expect(x % 10 == 0, 0)) {
    rarely();
    sink += x;
  }
  return x + sink;
}

WHOLE static int switching(int x) {
  switch (x % 8) {
  case 0: return sink;
  case 1: return sink * 3;
  case 2: return sink + 9;
  case 3: return sink ^ 77;
  case 4: return sink - x;
  case 5: return sink << 3;
  case 6: return sink | x;
  default: return 4;
  }
}

WHOLE static int picked(int x) { return x * 17 + sink; }
static int (*pick(void))(int) { return picked; }
int indirect(int) __attribute__((ifunc("pick")));

WHOLE static int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }

static jmp_buf way_back;
WHOLE static void leaps(void) { longjmp(way_back, 1); }

WHOLE int stack_depth(void) {
  void *frames[64];
  return backtrace(frames, 64);
}

WHOLE static void at_load(void) { sink++; }
__attribute__((constructor)) static void constructor(void) { TIMES(2) at_load(); }
__attribute__((destructor)) static void destructor(void) { TIMES(3) at_load(); }

WHOLE int (*address_of_exported(void))(int) { return exported; }

WHOLE int exercise(int (*callback)(int)) {
  int sum = 0, two[2] = {2, 1};
  TIMES(10) sum += exported(turn);
  TIMES(20) sum += private(turn);
  TIMES(30) sum += hidden(turn);
  TIMES(40) empty();
  TIMES(45) sum += interposed(turn);
  TIMES(50) sum += pointer(turn);
  TIMES(60) sum += jumper(turn);
  TIMES(70) sum += plt_jumper(turn);
  TIMES(80) sum += pointer_jumper(turn, pointer);
  TIMES(90) sum += branching_jumper(turn);
  TIMES(3) sum += recursive(10 + sink * 0);
  TIMES(100) sum += *looping("a loop\0x");
  TIMES(110) sum += with_cold_part(turn);
  TIMES(120) sum += switching(turn);
  TIMES(130) sum += indirect(turn);
  TIMES(140) sum += callback(turn);
  TIMES(150) qsort(two, 2, sizeof *two, compare);
  TIMES(160) if (!setjmp(way_back)) leaps();
  return sum;
}
