// A copy whose input is contiguous across the rows. A thread transposes a patch of HEIGHT rows in its registers, so that
// its loads are vectors too. Expects the names in elementwise.cuh, whose rows are here rows of patches.
#include "elementwise.cuh"

constexpr int HEIGHT = A::VECTOR;
static_assert(A::ALONG == ROW);

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  at[ROW] *= HEIGHT;
  Vec<A::Type, HEIGHT> columns[WIDTH];
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) columns[j] = load<A, HEIGHT>(p, {0, at[ROW], at[COLUMN] + j, 0});
#pragma unroll
  for (int i = 0; i < HEIGHT; ++i, ++at[ROW]) {
    Vec<A::Type, WIDTH> row;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) row[j] = columns[j][i];
    epilogue(Memory<WIDTH>{p, at}, cast<Accumulator>(row));
  }
}
