/* One function for each rule about calls that ld.so cannot count. Build at -O2. */
#include "spin.h"

#define WORKER(name)                                                           \
  APART unsigned name(unsigned long turns) {                                   \
    unsigned x = __LINE__;                                                     \
    SPIN(turns, x)                                                             \
    return x;                                                                  \
  }

/* Time passes up a chain of only callers, whether they call or jump. */
static WORKER(only_leaf)
APART static unsigned only_middle(unsigned long turns) { return only_leaf(turns); }
APART unsigned only_top(unsigned long turns) { return only_middle(turns) + 1; }

/* It does not pass where there are two, though one of them never runs. */
static WORKER(has_two_callers)
APART unsigned first_caller(unsigned long turns) { return has_two_callers(turns) + 1; }
APART unsigned idle_caller(unsigned long turns) { return has_two_callers(turns) + 2; }

/* Nor from a function that others could call: exported, or by a pointer. */
WORKER(exported)
extern unsigned exported_directly(unsigned long) __attribute__((alias("exported"), visibility("hidden")));
static WORKER(address_taken)
static WORKER(in_table)
unsigned (*volatile pointer)(unsigned long);
unsigned (*volatile table[])(unsigned long) = {in_table};
APART unsigned leaky(unsigned long turns) {
  pointer = address_taken;
  return exported_directly(turns) + address_taken(turns) + in_table(turns);
}

/* A call to an IFUNC is a plain call to what it picks. */
static WORKER(picked)
static unsigned (*pick(void))(unsigned long) { return picked; }
unsigned dispatched(unsigned long turns) __attribute__((ifunc("pick")));
APART unsigned ifunc_caller(unsigned long turns) { return dispatched(turns) + 1; }

/* ld.so books both jumps to tail_caller. */
WORKER(tail_target)
APART unsigned jumper(unsigned long turns) { return tail_target(turns); }
APART unsigned first_jumper(unsigned long turns) { return jumper(turns); }
APART unsigned tail_caller(unsigned long turns) { return first_jumper(turns) + 1; }

/* Two chains of jumps reach joined, so its arc stays as recorded. */
APART unsigned joined(unsigned x) { return x + 1; }
APART unsigned left(unsigned x) { return joined(x + 1); }
APART unsigned right(unsigned x) { return joined(x + 2); }
APART unsigned forked(unsigned x) { return x & 1 ? left(x) : right(x); }
APART unsigned fork_caller(unsigned x) { return forked(x) + 1; }

/* Two of three calls bypass the PLT. */
APART unsigned partly_counted(unsigned x) { return x + 1; }
extern unsigned bypass(unsigned) __attribute__((alias("partly_counted"), visibility("hidden")));
APART unsigned bypasser(unsigned x) { return bypass(bypass(x)) + 1; }

APART unsigned run(unsigned long turns) {
  turns /= 7;
  return only_top(turns) + first_caller(turns) + leaky(turns) + ifunc_caller(turns) +
         tail_caller(turns) + fork_caller(1) + partly_counted(1) + bypasser(1);
}
