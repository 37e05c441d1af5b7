//! The sources of programs that the tests of both machines run. See [`super::Dir::cc`].

/// Opens and closes two plugins, in a thread that blocks all signals.
pub const PLUGINS: &str = r#"APART void *work(void *_) {
          sigset_t all; sigfillset(&all); sigprocmask(SIG_BLOCK, &all, 0);
          for (int round = 0; round < 6; round++) {
            void *plugin = dlopen(round % 2 ? "./one.so" : "./two.so", RTLD_LAZY);
            ((void (*)(void))dlsym(plugin, "enter"))();
            dlclose(plugin);
          }
          sigpending(&all); return (void *)(long)sigismember(&all, SIGURG);
        }
        int main() { pthread_t t; void *pending; pthread_create(&t, 0, work, 0); pthread_join(t, &pending); return !!pending; }"#;

/// Calls `tiny` 99 times. It then executes its arguments, or ends by the signal that it is given.
pub const ANY_END: &str = r#"int main(int argc, char **argv) {
          for (int i = 0; i < 99; i++) tiny(i);
          if (argc > 2) execv(argv[0], argv + 1);
          atoi(argv[1]) ? raise(atoi(argv[1])) : _exit(0);
        }"#;

/// Prints its calls of `tiny`, and how many of its handlers could not unwind.
pub const UNWINDING_HANDLER: &str = r#"#include <execinfo.h>
        #include <sys/time.h>
        #ifdef __aarch64__
        // Its PLT has no unwind data, so a stack would end there even without soprof.
        __attribute__((noplt)) __typeof(tiny) tiny;
        __attribute__((noplt)) __typeof(ualarm) ualarm;
        #endif
        volatile long handled, short_stacks;
        // The first short stack is printed, so that a failing test shows where it ended.
        void handle(int _) { void *frames[32]; int depth = backtrace(frames, 32);
          if (depth < 5 && !short_stacks++) backtrace_symbols_fd(frames, depth, 1);
          tiny(0); handled++; }
        int main() {
          void *frame; backtrace(&frame, 1); signal(SIGALRM, handle); ualarm(500, 500);
          long calls = 0;
          for (; handled < 1000; calls++) tiny(0);
          ualarm(0, 0); printf("%ld %ld", calls + handled + 1, short_stacks);
        }"#;

/// Kills soprof, and then starts a thread on a stack that is full of rubbish.
pub const ORPHAN: &str = r#"void *work(void *_) { for (int i = 0; i < 1000000; i++) tiny(i); return dlopen("libm.so.6", RTLD_NOW); }
        int main() { pthread_t t; kill(getppid(), SIGKILL); usleep(100000);
          static char stack[1 << 20]; __builtin_memset(stack, 0x55, sizeof stack);
          pthread_attr_t own; pthread_attr_init(&own); pthread_attr_setstack(&own, stack, sizeof stack);
          pthread_create(&t, &own, work, 0); work(0); pthread_join(t, 0); puts("done"); }"#;

/// Prints what its handlers, timers, masks and children did, and ends by SIGRTMIN.
pub const SIGNALS: &str = r#"#include <errno.h>
        #include <sys/time.h>
        #include <sys/wait.h>
        volatile int got[65];
        void count(int number) { got[number]++; }
        int main() {
          unsigned x = 1; int status; sigset_t held; sigemptyset(&held); sigaddset(&held, SIGRTMIN);
          for (int number = 1; number < 65; number++)
            sigaction(number, &(struct sigaction){.sa_handler = count}, 0);
          sigprocmask(SIG_BLOCK, &held, 0);
          for (int i = 0; i < 100; i++) raise(SIGRTMIN), raise(SIGTRAP);
          setitimer(ITIMER_PROF, &(struct itimerval){{0, 10000}, {0, 10000}}, 0);
          SPIN(500000000, x)
          setitimer(ITIMER_PROF, &(struct itimerval){0}, 0);
          printf("%d %d %d", got[SIGPROF] > 20, got[SIGTRAP], got[SIGRTMIN]);
          sigprocmask(SIG_UNBLOCK, &held, 0);
          ualarm(100000, 100000);
          printf(" %d %d", got[SIGRTMIN], sleep(20) > 0 && errno == EINTR);
          ualarm(0, 0); signal(SIGCHLD, SIG_DFL);
          int child = fork();
          if (!child) raise(SIGSTOP), _exit(7);
          waitpid(child, &status, WUNTRACED); printf(" %d", WIFSTOPPED(status));
          kill(child, SIGCONT);
          waitpid(child, &status, 0); printf(" %d", WEXITSTATUS(status));
          fflush(stdout); signal(SIGRTMIN, SIG_DFL); raise(SIGRTMIN);
        }"#;

/// Each signal must end one wait. Its handler leaves an ignored one pending, which stops the thread
/// again as the handler returns. Prints what goes wrong.
pub const INTERRUPTIONS: &str = r#"#include <errno.h>
        #include <sys/epoll.h>
        volatile int handled;
        int handle(int _) { handled++; raise(SIGWINCH); return 3; }
        int main() {
          struct sigaction action = {.sa_handler = (void *)handle};
          sigaddset(&action.sa_mask, SIGWINCH); sigaction(SIGALRM, &action, 0);
          sigset_t none, alarm; sigemptyset(&none); sigemptyset(&alarm); sigaddset(&alarm, SIGALRM);
          sigprocmask(SIG_BLOCK, &alarm, 0);
          int poller = epoll_create1(0);
          for (int round = 1; round <= 200; round++) {
            ualarm(2000, 0);
            /* The kernel would make the second call again, were there no handler. */
            int result = round % 2 ? epoll_pwait(poller, &(struct epoll_event){0}, 1, 5000, &none) : sigsuspend(&none);
            if (result != -1 || errno != EINTR || handled != round) return printf("%d: %d", round, result);
          }
        }"#;

/// `tiny` is called by threads that come and go, and by children of `fork` and `vfork`, all at once.
pub const CHILDREN: &str = r#"#include <sys/wait.h>
        #define CALLER(name) APART void *name(void *_) { for (int i = 0; i < 50000; i++) tiny(i); return 0; }
        CALLER(in_thread) CALLER(in_child) CALLER(in_parent) CALLER(after_vfork)
        int main() {
          for (int round = 0; round < 10; round++) {
            pthread_t thread; pthread_create(&thread, 0, in_thread, 0);
            if (!vfork()) after_vfork(0), _exit(0);
            if (!fork()) pthread_create(&thread, 0, in_thread, 0), in_child(0), _exit(pthread_join(thread, 0));
            in_parent(0); pthread_join(thread, 0);
            while (wait(0) > 0);
          }
        }"#;
