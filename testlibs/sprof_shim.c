/* Preloaded into glibc's sprof, to compare with it. Its private dlopen flag trips an
   assertion in ld.so before glibc 2.38, so this clears the flag. */
#define _GNU_SOURCE
#include <dlfcn.h>

void *dlopen(const char *path, int mode) {
  void *(*next)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
  return next(path, mode & ~0x40000000);
}
