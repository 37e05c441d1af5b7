/* The time is in the loop's body, which becomes run._omp_fn.0. */
#include "spin.h"

APART unsigned run(unsigned long turns) {
  unsigned sum = 0;
#pragma omp parallel for reduction(+ : sum) num_threads(2)
  for (int part = 0; part < 4; part++) {
    unsigned x = part;
    SPIN(turns / 4, x)
    sum += x;
  }
  return sum;
}
