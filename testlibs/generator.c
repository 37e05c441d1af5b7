/* Makes a function at run time, names it in its perf map, and spends 0.3 s beneath it.
   Usage: generator [stale|foreign], which backdates the map or gives it away. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utime.h>

#include "spin.h"

APART unsigned work(void) {
  unsigned x = 1;
  SPIN(turns_for(0, NULL, 0.3), x)
  return x;
}

int main(int argc, char **argv) {
  /* push %rbp; mov %rsp, %rbp; call *%rdi; pop %rbp; ret */
  static const char code[] = "\x55\x48\x89\xe5\xff\xd7\x5d\xc3";
  void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(page, code, sizeof code);

  char path[64];
  sprintf(path, "/tmp/perf-%d.map", getpid());
  unlink(path);
  FILE *map = fopen(path, "w");
  fprintf(map, "%lx 8 made at run time\n", (unsigned long)page);
  fclose(map);
  if (argc > 1 && !strcmp(argv[1], "stale"))
    utime(path, &(struct utimbuf){1e9, 1e9});
  if (argc > 1 && !strcmp(argv[1], "foreign") && chown(path, 65534, 65534))
    return 1;
  puts(path);

  ((void (*)(void *))page)(work);
  return 0;
}
