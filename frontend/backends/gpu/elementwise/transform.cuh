// Winograd's transforms. Each thread loads a SIZE x SIZE tile X, multiplies its rows and then its columns by M, and
// stores the NEW_SIZE x NEW_SIZE tile M X M'. Expects MATRIX, which is M, and the names in elementwise.cuh; and if it
// IS_LAST, those in plain_sum.cuh.
#include "elementwise.cuh"
#if IS_LAST
#include "plain_sum.cuh"
#endif

static_assert(WIDEST == 1, "a thread has one tile");

template <class Line> DEVICE Vec<Accumulator, NEW_SIZE> transformed(Line line) {
  constexpr double matrix[NEW_SIZE][SIZE] = MATRIX;
  Vec<Accumulator, NEW_SIZE> result{};
#pragma unroll
  for (int i = 0; i < NEW_SIZE; ++i)
#pragma unroll
    for (int j = 0; j < SIZE; ++j)
      if (matrix[i][j] != 0) result[i] += Accumulator(matrix[i][j]) * line(j);
  return result;
}

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  Accumulator x[SIZE * SIZE];
#pragma unroll
  for (int cell = 0; cell < SIZE * SIZE; ++cell) x[cell] = cast<Accumulator>(load<A, 1>(p, {0, 0, at[COLUMN], cell})[0]);
  Vec<Accumulator, NEW_SIZE> half[SIZE];
#pragma unroll
  for (int i = 0; i < SIZE; ++i) half[i] = transformed([&](int j) { return x[i * SIZE + j]; });
  Vec<Accumulator, NEW_SIZE> full[NEW_SIZE];
#pragma unroll
  for (int j = 0; j < NEW_SIZE; ++j) full[j] = transformed([&](int i) { return half[i][j]; });
#if IS_LAST
  Accumulator total = 0;
#pragma unroll
  for (int cell = 0; cell < NEW_SIZE * NEW_SIZE; ++cell) total += full[cell % NEW_SIZE][cell / NEW_SIZE];
  if (!is_finite(total)) {
#pragma unroll 1
    for (at[ROW] = 0; at[ROW] < NEW_SIZE * NEW_SIZE; ++at[ROW]) epilogue(Memory<1>{p, at}, plain_sum<Accumulator>(p, at));
    return;
  }
#endif
#pragma unroll
  for (int cell = 0; cell < NEW_SIZE * NEW_SIZE; ++cell)
    epilogue(Memory<1>{p, {0, cell, at[COLUMN], 0}}, Vec<Accumulator, 1>{full[cell % NEW_SIZE][cell / NEW_SIZE]});
}
