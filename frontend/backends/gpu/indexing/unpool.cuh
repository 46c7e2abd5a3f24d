// The gradient of max pooling. K runs over the windows that hold this pixel; a window's gradient A is added if its
// argmax index B points to the pixel. Expects the names in elementwise.cuh.
#include "elementwise.cuh"

#ifdef CELLS
// With a stride, a thread has all PHASES pixels within one, as its rows, and loads each of their WINDOWS once.
// CELLS has the index that points to a pixel from a window, or -1.
template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  constexpr int cells[PHASES][WINDOWS] = CELLS;
  Vec<Accumulator, WIDTH> sums[PHASES]{};
#pragma unroll
  for (int window = 0; window < WINDOWS; ++window) {
    const auto dy = cast<Accumulator>(load<A, WIDTH>(p, {0, 0, at[COLUMN], window}));
    const auto index = load<B, WIDTH>(p, {0, 0, at[COLUMN], window});
#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase)
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (cells[phase][window] >= 0 && index[i] == cells[phase][window]) sums[phase][i] += dy[i];
  }
#pragma unroll
  for (int phase = 0; phase < PHASES; ++phase) epilogue(Memory<WIDTH>{p, {0, phase, at[COLUMN], 0}}, sums[phase]);
}
#else
template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  const Memory<WIDTH> memory{p, at};
  Vec<Accumulator, WIDTH> sum{};
#pragma unroll UNROLL
  for (Index cell = 0; cell < p.k; ++cell) {
    at[K] = cell;
    const auto dy = cast<Accumulator>(load<A, WIDTH>(p, at));
    const auto index = load<B, WIDTH>(p, at);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum[i] += index[i] == cell ? dy[i] : 0;
  }
  epilogue(memory, sum);
}
#endif
