/* Usage: server IDLE_THREADS [ROUNDS]. Two threads call the library's `run` again and again, or with
   ROUNDS so many times, while the others wait. Without ROUNDS it echoes its input meanwhile. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "spin.h"

unsigned run(unsigned long turns);

#ifndef TURNS_A_ROUND
#define TURNS_A_ROUND 10000000
#endif

static unsigned long rounds = -1;

APART static void *work(void *unused) {
  pthread_setname_np(pthread_self(), "worker");
  for (unsigned long round = 0; round < rounds; round++)
    run(TURNS_A_ROUND);
  return unused;
}

APART static void *idle(void *unused) {
  pthread_setname_np(pthread_self(), "pool");
  epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1);
  _exit(9);
  return unused;
}

int main(int argc, char **argv) {
  pthread_t workers[2], other;
  /* For where Yama would keep a sibling from tracing it. */
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  if (argc > 2)
    rounds = atol(argv[2]);
  for (int i = 0; i < atoi(argv[1]); i++)
    pthread_create(&other, NULL, idle, NULL);
  for (int i = 0; i < 2; i++)
    pthread_create(&workers[i], NULL, work, NULL);
  if (argc > 2)
    return pthread_join(workers[0], NULL) || pthread_join(workers[1], NULL);
  for (char line[80]; fgets(line, sizeof line, stdin); fflush(stdout))
    fputs(line, stdout);
  _exit(0);
}
