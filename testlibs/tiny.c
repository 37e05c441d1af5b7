/* With -DLIBRARY, one tiny function. Without, a program in which so many threads call it. */
#ifdef LIBRARY
int tiny(int x) { return x + 1; }
#else
#include <pthread.h>
#include <stdlib.h>

int tiny(int x);

static void *call(void *unused) {
  for (int turn = 0; turn < 400000000; turn++)
    tiny(turn);
  return unused;
}

int main(int argc, char **argv) {
  pthread_t threads[64];
  int all = argc > 1 ? atoi(argv[1]) % 64 : 1;
  for (int i = 0; i < all; i++)
    pthread_create(&threads[i], NULL, call, NULL);
  for (int i = 0; i < all; i++)
    pthread_join(threads[i], NULL);
  return 0;
}
#endif
