/* A program without libc, so that its stacks lie wholly in files that the tests can keep. It calls
   the `run` of four other sources. TURNS sets the work. */
unsigned run_shares(unsigned long turns);
unsigned run_clones(unsigned long turns);
unsigned run_inlines(unsigned long turns);
unsigned run_cycle(unsigned long turns);

#ifdef __x86_64__
enum { SYS_getpid = 39, SYS_exit = 60 };
__asm__(".text\n"
        ".globl _start\n.type _start, @function\n"
        "_start: .cfi_startproc\n.cfi_undefined rip\n call main\n hlt\n.cfi_endproc\n"
        ".size _start, . - _start\n"
        ".type enter_kernel, @function\n"
        "enter_kernel: .cfi_startproc\n mov %rdi, %rax\n xor %edi, %edi\n syscall\n ret\n"
        ".cfi_endproc\n.size enter_kernel, . - enter_kernel\n");
#else
enum { SYS_getpid = 172, SYS_exit = 93 };
__asm__(".text\n"
        ".globl _start\n.type _start, %function\n"
        "_start: .cfi_startproc\n.cfi_undefined x30\n bl main\n brk 0\n.cfi_endproc\n"
        ".size _start, . - _start\n"
        ".type enter_kernel, %function\n"
        "enter_kernel: .cfi_startproc\n mov x8, x0\n mov x0, 0\n svc 0\n ret\n"
        ".cfi_endproc\n.size enter_kernel, . - enter_kernel\n");
#endif
long enter_kernel(long number);

static volatile unsigned sink;

__attribute__((noipa)) static void ask_kernel(unsigned long calls) {
  while (calls--)
    sink = enter_kernel(SYS_getpid);
}

/* The frame's size and alignment are known only at run time. */
__attribute__((noipa)) static void realigned(unsigned long length) {
  volatile char aligned[64] __attribute__((aligned(64))), variable[length];
  aligned[0] = variable[0] = 0;
  sink = run_inlines(TURNS) + aligned[0] + variable[0];
}

int main(void) {
  sink = run_shares(TURNS);
  sink = run_clones(TURNS);
  sink = run_cycle(TURNS);
  realigned(40);
  ask_kernel(TURNS / 1000 + 1);
  return enter_kernel(SYS_exit);
}
