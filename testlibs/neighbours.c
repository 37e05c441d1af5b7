/* Built with -DLIBRARY and -falign-functions=1, `rare` and `frequent` share a counter. */
#ifdef LIBRARY
#include <unistd.h>

__attribute__((aligned(64))) int rare(int x) { return x + 1; }
int frequent(int x) { return x + 2; }
__attribute__((aligned(64))) int alone(int x) { return x + getppid(); }
#else
int rare(int), frequent(int), alone(int);

int main(void) {
  int x = rare(0);
  for (int call = 0; call < 20; call++)
    x = alone(frequent(x));
  return 0;
}
#endif
