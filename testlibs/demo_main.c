/* Usage: prog [SECONDS] */
#include "spin.h"

unsigned x1(unsigned long turns);
unsigned x2(unsigned long turns);

int main(int argc, char **argv) {
  unsigned long turns = turns_for(argc, argv, 3);
  x1(turns);
  x2(turns);
  return 0;
}
