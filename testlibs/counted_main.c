/* Calls counted.c from a program: directly, by dlsym, in threads, a handler, a coroutine and a child. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "spin.h"

int exported(int), exercise(int (*)(int)), stack_depth(void), (*address_of_exported(void))(int);

static volatile int sink;

#define CALLER(type, name, parameters, times)                                  \
  APART type name parameters {                                                 \
    for (int turn = 0; turn < (times); turn++)                                 \
      sink = exported(turn);                                                   \
    return (type)0;                                                            \
  }

CALLER(void *, in_thread, (void *unused), 1000000)
CALLER(void, in_handler, (int unused), 5)
CALLER(void, in_coroutine, (void), 6)
CALLER(int, in_child, (void), 7)
CALLER(int, callback, (int unused), 1)

APART int interposed(int x) { return x; }

APART void by_dlsym(void) {
  int (*function)(int) = dlsym(RTLD_DEFAULT, "exported");
  for (int turn = 0; turn < 8; turn++)
    sink = function(turn);
}

int main(void) {
  printf("%d %d %d\n", exercise(callback), stack_depth(), address_of_exported() == exported);
  fflush(stdout);
  by_dlsym();
  signal(SIGUSR1, in_handler);
  raise(SIGUSR1);

  static char small_stack[8192];
  ucontext_t coroutine, here;
  getcontext(&coroutine);
  coroutine.uc_stack = (stack_t){.ss_sp = small_stack, .ss_size = sizeof small_stack};
  coroutine.uc_link = &here;
  makecontext(&coroutine, in_coroutine, 0);
  swapcontext(&here, &coroutine);

  pthread_t threads[4];
  for (int i = 0; i < 4; i++)
    pthread_create(&threads[i], NULL, in_thread, NULL);
  if (!fork())
    _exit(in_child());
  for (int i = 0; i < 4; i++)
    pthread_join(threads[i], NULL);
  return wait(NULL) < 0;
}
