/* Usage: driver [SECONDS]. Calls the library's `run` once. */
#include "spin.h"

unsigned run(unsigned long turns);

int main(int argc, char **argv) {
  run(turns_for(argc, argv, 0.4));
  return 0;
}
