// Attention's dropout mask as a tensor, from the seed A and the offset B.
// Expects Counter, whose offset is the element's row-major index, and the names in dropout.cuh and elementwise.cuh.
#include "dropout.cuh"
#include "elementwise.cuh"

DEVICE int position_in_group(u32 position) { return position % 2 + position / 8 % 2 * 2; }

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  const Memory<WIDTH> memory{p, at};
  const i64 seed = load<A, 1>(p, at)[0], offset = load<B, 1>(p, at)[0];
  Vec<bool, WIDTH> result;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i, ++at[COLUMN]) {
    Index head = locate<Counter>(p, at).offset;  // counted through the batch
    const Index key = take(head, p.keys), query = take(head, p.queries);
    const u32 kept = draw(0, seed, offset, counter_of(p, {0, query, key, head}));
    result[i] = kept >> 8 * position_in_group(key) + 4 + position_in_group(query) & 1;
  }
  epilogue(memory, result);
}
