/* Usage: host SECONDS SCENE [PLUGIN...]. Calls the library's `run` in one of the ways
   that trouble profilers. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

unsigned run(unsigned long turns);

static unsigned long turns;
static volatile unsigned sink;

APART static void *in_thread(void *unused) {
  sink = run(turns / 8);
  return unused;
}

APART static void in_child(void) { sink = run(turns); }

APART static void in_handler(int number) { sink = run(turns) + number; }

APART static void deeply(int depth) {
  volatile char ballast[1024];
  ballast[0] = 0;
  if (depth)
    deeply(depth - 1);
  else
    sink = run(turns);
  sink += ballast[0];
}

/* Each plugin is closed before the next is opened, so they share their addresses. */
APART static void in_plugins(char **paths) {
  for (; *paths; paths++) {
    void *plugin = dlopen(*paths, RTLD_LAZY | RTLD_DEEPBIND);
    if (!plugin)
      exit(9);
    unsigned (*plugin_run)(unsigned long) = dlsym(plugin, "run");
    sink = plugin_run(turns);
    dlclose(plugin);
  }
}

int main(int argc, char **argv) {
  const char *scene = argv[2];
  turns = turns_for(argc, argv, 0);
  if (!strcmp(scene, "threads")) {
    pthread_t threads[8];
    for (int i = 0; i < 8; i++)
      pthread_create(&threads[i], NULL, in_thread, NULL);
    for (int i = 0; i < 8; i++)
      pthread_join(threads[i], NULL);
  } else if (!strcmp(scene, "fork")) {
    if (fork())
      wait(NULL);
    else
      in_child();
  } else if (!strcmp(scene, "handler")) {
    signal(SIGUSR1, in_handler);
    raise(SIGUSR1);
  } else if (!strcmp(scene, "deep")) {
    deeply(400);
  } else if (!strcmp(scene, "plugins")) {
    in_plugins(argv + 3);
  } else {
    sink = run(turns);
    if (!strcmp(scene, "crash"))
      raise(SIGSEGV);
    if (!strcmp(scene, "vanish"))
      _exit(0);
    if (!strcmp(scene, "exec"))
      execlp("sh", "sh", "-c", "i=0; while [ $i -lt 2000000 ]; do i=$((i+1)); done", NULL);
    if (!strcmp(scene, "linger")) {
      puts("ready");
      fflush(stdout);
      for (int second = 0; second < 60; second++)
        sleep(1);
    }
  }
  return 0;
}
