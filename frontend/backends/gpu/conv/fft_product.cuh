// One complex matmul for each frequency: Spectrum = the sum over K of conj(A) * B. The lanes of a warp take adjacent
// frequencies, and each thread a tile of ROWS by COLUMNS. Neighbouring warps share their rows of A through L1.
//
// Expects Real, THREADS, ROWS, COLUMNS, and:
//   A, B, Spectrum   indexed by (2 * frequency, row, column, k), where the frequencies of all groups follow each other
//   Params::frequencies, rows, columns, k, row_tiles and column_tiles
#include "dft.cuh"

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index warp = Index(block_index()) * (THREADS / 32) + thread_index() / 32;
  const Index column = take(warp, p.column_tiles) * COLUMNS, row = take(warp, p.row_tiles) * ROWS;
  const Index frequency = warp * 32 + thread_index() % 32;
  if (frequency >= p.frequencies) return;

  Complex sums[ROWS][COLUMNS]{};
#pragma unroll(ROWS * COLUMNS > 4 ? 2 : 8)
  for (Index k = 0; k < p.k; ++k) {
    Complex b[COLUMNS];
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) b[j] = load_complex<B>(p, {2 * frequency, 0, smaller<Index>(column + j, p.columns - 1), k});
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const Complex a = conjugate(load_complex<A>(p, {2 * frequency, smaller<Index>(row + i, p.rows - 1), 0, k}));
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) sums[i][j] = multiply_add(a, b[j], sums[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j)
      store_complex<Spectrum>(p, {2 * frequency, row + i, column + j, 0}, sums[i][j], row + i < p.rows && column + j < p.columns);
}
