// Gather, padding and resizing: reads A at positions given by tables; see ops/lookup.py. A's K side runs over the axes
// that are looked up, and the tables' K side over the taps. If IS_WEIGHTED, the result is a weighted sum of the taps;
// otherwise a position out of range gives FILL. Each SHARING adjacent columns have the same entries in the tables.
// Expects each_weight(), and the names in tables.cuh and elementwise.cuh.
#include "tables.cuh"
#include "elementwise.cuh"

// Looks up WIDTH columns that share their entries in the tables.
template <int WIDTH> DEVICE Vec<Accumulator, WIDTH> look_up(const Params& p, Point at) {
  Vec<Accumulator, WIDTH> sum{};
#pragma unroll UNROLL
  for (Index tap = 0; tap < p.k; ++tap) {
    at[K] = tap;
    const Target target = read_tables(p, at);
    const bool is_inside = target.is_inside;
    Point source = at;
    source[K] = target.position;
    Accumulator weight = 1;
    each_weight([&]<class Weights>(Weights) { weight *= load<Weights, 1>(p, at)[0]; });
    const auto x = cast<Accumulator>(input<A, WIDTH>(p, source, is_inside));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum[i] = IS_WEIGHTED ? sum[i] + weight * x[i] : is_inside ? x[i] : FILL;
  }
  return sum;
}

// A thread waits for its position, and then for its data. With the tables in L2 a wave earlier, only one wait is long.
DEVICE void prefetch_tables(const Params& p, Point at) {
  constexpr int WAVE = 1 << 18;  // roughly, in threads
  if (at[COLUMN] / WIDEST >= p.whole - WAVE) return;
  at[COLUMN] += WAVE * WIDEST;
  each_table(p, [&]<class Table>(Table, Index) { prefetch_to_l2(Table::address(p, locate<Table>(p, at))); });
}

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  constexpr int RUN = smaller(WIDTH, SHARING);
  const Memory<WIDTH> memory{p, at};
  if (WIDTH == WIDEST && thread_index() == 0) prefetch_tables(p, at);
  Vec<Vec<Accumulator, RUN>, WIDTH / RUN> runs;
#pragma unroll
  for (int i = 0; i < WIDTH / RUN; ++i, at[COLUMN] += RUN) runs[i] = look_up<RUN>(p, at);
  epilogue(memory, reinterpret<Vec<Accumulator, WIDTH>>(runs));
}
