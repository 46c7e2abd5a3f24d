// The gradient of gather; see ops/gather.py. C holds positions in the gradient A, sorted by their rows, and B where
// each row starts in C; see row_starts.cuh. A thread sums A at its row's positions, in order.
// Expects Counter, whose offset is the row, and the names in elementwise.cuh.
#include "elementwise.cuh"

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  const Memory<WIDTH> memory{p, at};
  const Index row = locate<Counter>(p, at).offset;
  // Clamped, because a kernel that is timed alone finds noise in B and C.
  const auto start = [&](Index of) { return Index(smaller<Unsigned>(load<B, 1>(p, {0, 0, 0, of})[0], p.k)); };
  const Index first = start(row), end = start(row + 1);
  Vec<Accumulator, WIDTH> sum{};
#pragma unroll UNROLL
  for (Index key = first; key < end; ++key) {
    at[K] = smaller<Unsigned>(load<C, 1>(p, {0, 0, 0, key})[0], p.k - 1);
    const auto dy = cast<Accumulator>(load<A, WIDTH>(p, at));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum[i] += dy[i];
  }
  epilogue(memory, sum);
}
