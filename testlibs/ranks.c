/* An MPI program in which rank 1 has three times the work of rank 0. */
#include <mpi.h>

#include "spin.h"

unsigned x1(unsigned long turns);

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  unsigned long turns = turns_for(argc, argv, 1);
  MPI_Bcast(&turns, 1, MPI_UNSIGNED_LONG, 0, MPI_COMM_WORLD);
  x1(turns * (1 + 2 * rank));
  return MPI_Finalize();
}
