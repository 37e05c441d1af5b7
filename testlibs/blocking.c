/* Usage: blocking SECONDS. Loops over blocking calls, each in a thread of its own, with some work
   between the calls and a stream of ignored signals. Prints each call that goes wrong. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "spin.h"

#define MILLISECOND 1000000l
#define BLOCK (1 << 20)

static long deadline;
static int silent[2], stream[2], poller, zero;
static sem_t never;

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* Each returns whether its call timed out, or moved all its data. */
static int by_read(void) { return read(silent[0], &(char){0}, 1) < 0 && errno == EAGAIN; }

static int by_poll(void) { return !poll(&(struct pollfd){silent[0], POLLIN, 0}, 1, 1); }

static int by_epoll_wait(void) { return !epoll_wait(poller, &(struct epoll_event){0}, 1, 1); }

static int by_long_epoll_wait(void) { return !epoll_wait(poller, &(struct epoll_event){0}, 1, 100); }

static int by_nanosleep(void) { return !nanosleep(&(struct timespec){0, MILLISECOND}, NULL); }

static int by_sem_timedwait(void) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  long nanoseconds = until.tv_nsec + MILLISECOND;
  until.tv_sec += nanoseconds / (1000 * MILLISECOND);
  until.tv_nsec = nanoseconds % (1000 * MILLISECOND);
  return sem_timedwait(&never, &until) && errno == ETIMEDOUT;
}

static int by_large_write(void) {
  static unsigned words[BLOCK / 4], next;
  for (int i = 0; i < BLOCK / 4; i++)
    words[i] = next++;
  return write(stream[1], words, BLOCK) == BLOCK;
}

static int by_large_read(void) {
  static char room[8 * BLOCK];
  return read(zero, room, sizeof room) == sizeof room;
}

static struct call {
  const char *name;
  int (*make)(void);
  long least_time;
  pthread_t thread;
} calls[] = {
    {"read", by_read, 0, 0},
    {"poll", by_poll, MILLISECOND, 0},
    {"epoll_wait", by_epoll_wait, MILLISECOND, 0},
    {"long epoll_wait", by_long_epoll_wait, 100 * MILLISECOND, 0},
    {"nanosleep", by_nanosleep, MILLISECOND, 0},
    {"sem_timedwait", by_sem_timedwait, MILLISECOND, 0},
    {"large write", by_large_write, 0, 0},
    {"large read", by_large_read, 0, 0},
};
#define EACH(call) for (struct call *call = calls; call < calls + sizeof calls / sizeof *calls; call++)

static void *repeat(void *argument) {
  struct call *call = argument;
  for (unsigned x = 1; now() < deadline;) {
    SPIN(100000, x)
    long start = now();
    if (!call->make() || now() - start < call->least_time)
      printf("%s after %ld ns: %s\n", call->name, now() - start, strerror(errno));
  }
  return NULL;
}

static void *check_stream(void *unused) {
  FILE *words = fdopen(stream[0], "r");
  for (unsigned word, expected = 0; fread_unlocked(&word, 4, 1, words); expected = word + 1)
    if (word != expected)
      puts("the stream is out of order");
  return unused;
}

int main(int argc, char **argv) {
  pthread_t checker;
  deadline = now() + atof(argv[argc - 1]) * 1000 * MILLISECOND;
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, silent) || pipe(stream))
    return 1;
  setsockopt(silent[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1000}, sizeof(struct timeval));
  poller = epoll_create1(0);
  zero = open("/dev/zero", O_RDONLY);
  sem_init(&never, 0, 0);
  pthread_create(&checker, NULL, check_stream, NULL);
  EACH(call) pthread_create(&call->thread, NULL, repeat, call);
  /* The signals go on until each call has ended, so one that they keep from timing out hangs. */
  EACH(call) while (pthread_tryjoin_np(call->thread, NULL)) {
    for (struct call *other = call; other < calls + sizeof calls / sizeof *calls; other++)
      pthread_kill(other->thread, SIGWINCH);
    usleep(30000);
  }
  close(stream[1]);
  return pthread_join(checker, NULL);
}
