// Where each row starts among the sorted rows A, by binary search.
// Expects Counter, whose offset is the row, and the names in elementwise.cuh.
#include "search.cuh"
#include "elementwise.cuh"

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  const Memory<WIDTH> memory{p, at};
  Vec<int, WIDTH> starts;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i, ++at[COLUMN]) starts[i] = first_at_least<A, K>(p, locate<Counter>(p, at).offset, 0, p.k);
  epilogue(memory, starts);
}
