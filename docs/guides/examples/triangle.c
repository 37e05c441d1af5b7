/* Sums the rows of a triangle. Later rows are longer, so equal numbers of rows are unequal work.
   It uses OpenMP, or MPI with -DUSE_MPI. */
#ifdef USE_MPI
#include <mpi.h>
#endif

#define ROWS 4000

__attribute__((noipa)) static double sum_row(int row) {
  double sum = 0;
  for (int column = 1; column <= row; column++)
    sum += 1.0 / column;
  return sum;
}

int main(int argc, char **argv) {
  int rank = 0, ranks = 1;
  double total = 0;
#ifdef USE_MPI
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
#endif
  for (int step = 0; step < 200; step++) {
#pragma omp parallel for reduction(+ : total)
    for (int row = ROWS * rank / ranks; row < ROWS * (rank + 1) / ranks; row++)
      total += sum_row(row);
#ifdef USE_MPI
    MPI_Barrier(MPI_COMM_WORLD);
#endif
  }
#ifdef USE_MPI
  MPI_Finalize();
#endif
  return total < 0;
}
