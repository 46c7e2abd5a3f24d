// Pools a convolution's results where epilogue.cuh has staged them: in lines of 16 pixels by up to 64 channels. A thread
// takes 8 channels of one window, and stores them through the pooling's own epilogue.
//
// Expects staging.cuh, and from pooling.py, in the namespace `pooling`:
//   Staged, epilogue()                          the type of the staged results, and the work after the pooling
//   WINDOW_Y, STRIDE_Y, WINDOW_X, STRIDE_X      in lines, and in the pixels of a line
//   LINES, IS_BY_WARP                           the lines that are pooled at once, by one warp or else by the whole block
//   IS_MAX, IS_PADDED                           whether it is not an average; whether a window may leave the result

struct Pooled {
  using Type = Staged;
  static constexpr Kind KIND = POOLED;
  static constexpr int SLOT = 0, BY_WARP = IS_BY_WARP, STEP = STRIDE_X;
  static constexpr int DOWN = (LINES - WINDOW_Y) / STRIDE_Y + 1, ACROSS = (16 - WINDOW_X) / STRIDE_X + 1;
  static_assert(sizeof(Type) == 2 && LINES >= WINDOW_Y && WINDOW_X <= 16);

  // A cell outside the convolution's result is staged as a number that changes no window.
  static DEVICE u32 masked(u32 pair, bool is_inside) {
    constexpr u32 LOWEST = same<Type, f16> ? 0xFC00FC00 : 0xFF80FF80;
    return is_inside || !IS_PADDED ? pair : IS_MAX ? LOWEST : 0;
  }

  static DEVICE Vec<float, 8> of_window(u32 staging, u32 line, u32 pixel, u32 vector) {
    Vec<u32, 4> best;
    Vec<float, 8> sums{};
#pragma unroll
    for (int cell = 0; cell < WINDOW_Y * WINDOW_X; ++cell) {
      const auto words = read<Vec<u32, 4>>(shared(staging + staged_offset(line + cell / WINDOW_X, pixel + cell % WINDOW_X, vector)));
      const auto values = cast<float>(reinterpret<Vec<Type, 8>>(words));
#pragma unroll
      for (int i = 0; i < 4; ++i) best[i] = cell ? maximum_pair(best[i], words[i], Type{}) : words[i];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += values[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] /= WINDOW_Y * WINDOW_X;
    return IS_MAX ? cast<float>(reinterpret<Vec<Type, 8>>(best)) : sums;
  }

  // `first` is the first window's point in the pooled result, where windows count as rows. Rows end at `row_end`.
  template <int THREADS>
  static DEVICE void pool(const Params& p, u32 thread, u32 staging, const Point& first, Index row_end, u32 columns) {
    const u32 vectors = columns / 8, items = DOWN * ACROSS * vectors;
#pragma unroll
    for (u32 start = 0; start < items; start += THREADS) {
      if (start + THREADS > items && start + thread >= items) break;
      const u32 window = (start + thread) / vectors, vector = (start + thread) % vectors;
      const Point at{first[BATCH], first[ROW] + Index(window), first[COLUMN] + Index(8 * vector), 0};
      const auto result = of_window(staging, window / ACROSS * STRIDE_Y, window % ACROSS * STRIDE_X, vector);
      pooling::epilogue(Memory<8>{p, at, at[ROW] < row_end && at[COLUMN] < p.columns}, result);
    }
  }
};
