/* An x86-64 program large enough for gprof's bins to drift below `hot`, into `idle`.
   PADDING varies how far, from 0 to 12 bytes. */
#include "spin.h"

#define TEXT(x) #x
#define VALUE(x) TEXT(x)

__asm__(".text\n"
        ".skip 500000, 0x90\n"
        ".balign 64\n"
        ".globl idle\n.type idle, @function\n"
        "idle: .skip 63, 0x90\n ret\n"
        ".size idle, . - idle\n"
        ".globl hot\n.type hot, @function\n"
        "hot: dec %rdi\n jnz hot\n ret\n"
        ".size hot, . - hot\n"
        ".skip 4 + " VALUE(PADDING) ", 0x90\n");

void hot(unsigned long turns);

int main(int argc, char **argv) {
  hot(4 * turns_for(argc, argv, 0.3));
  return 0;
}
