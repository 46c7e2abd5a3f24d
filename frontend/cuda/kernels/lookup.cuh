// Reads A through tables; see ops/lookup.py. A's depth runs over the axes that are looked up, and theirs over the taps.
#include "threads.cuh"

DEVICE void compute(const Params& p, Point at) {
  const Memory<WIDTH> memory{p, at};
  Vec<Sum, WIDTH> sum{};
#pragma unroll UNROLL
  for (Index tap = 0; tap < p.depth; ++tap) {
    at[DEPTH] = tap;
    Point source = at;
    source[DEPTH] = 0;
    bool is_inside = true;
    each_table(p, [&]<class Table>(Table, Index size) {
      const i64 given = load<Table, 1>(p, at)[0];
      is_inside &= given >= -size && given < size;
      source[DEPTH] = is_inside ? source[DEPTH] * size + Index(given < 0 ? given + size : given) : 0;
    });
    Sum weight = 1;
    each_weight([&]<class Weights>(Weights) { weight *= load<Weights, 1>(p, at)[0]; });
    const auto x = cast<Sum>(input<A, WIDTH>(p, source, is_inside));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum[i] = IS_WEIGHTED ? sum[i] + weight * x[i] : is_inside ? x[i] : FILL;
  }
  epilogue(memory, sum);
}
