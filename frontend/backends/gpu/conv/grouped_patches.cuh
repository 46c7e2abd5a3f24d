// What the tensor-core kernels for groups of 1, 2, 4 or 8 channels share. A persistent thread block has a warp for each of
// its VECTORS of 8 channels, and loops over patches: tiles of DOWN by ACROSS output pixels. An MMA takes 16 of those, with
// two taps.
//
// Expects MMA_INSTRUCTION, ACCUMULATOR_REGISTER, and from grouped_patches.py:
//   A   the input, indexed by (image, y, channel, x)
//   VECTORS, ACROSS, MMA_M (tiles of each warp), FOLD (see grouped_mma.cuh), CHANNELS (of a group)
//   TAPS_, STRIDE_ and DILATION_ for Y and X
//   Params::images, height, width, columns, slices, patches_down, patches_across and blocks_per_slice
#pragma once

// The 16 pixels of an MMA lie in one image row, or in two that are MMA_M apart. A warp's next MMA tile is one row lower.
constexpr int DOWN = 16 / ACROSS * MMA_M;
constexpr int HEIGHT = (DOWN - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int WIDTH = (ACROSS - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1;
constexpr int PIXEL_BYTES = 16 * VECTORS, ROW_BYTES = WIDTH * PIXEL_BYTES;
constexpr int BAND_TAPS = ceil_div(TAPS_Y, FOLD), BAND_BYTES = FOLD * ROW_BYTES;

static_assert(sizeof(A::Type) == 2 && 8 % CHANNELS == 0 && (ACROSS == 8 || ACROSS == 16));
static_assert(WIDTH <= 32, "the thread block copies at least one input row in each step");

// Hides the thread index, so that addresses are recomputed for each patch and leave the registers to the MMAs.
DEVICE u32 opaque_thread() { return opaque(thread_index()); }

// The offset of a pixel's vector. Vectors are swizzled, so that ldmatrix reads 8 pixels without bank conflicts.
template <int STRIDE> DEVICE u32 swizzled(u32 pixel, u32 vector) {
  return pixel * PIXEL_BYTES + (vector ^ pixel / STRIDE * VECTORS / 8 % VECTORS) * 16;
}

DEVICE Point origin_of(const Params& p, Index patch, Index column) {
  const Index x = take(patch, p.patches_across) * ACROSS, y = take(patch, p.patches_down) * DOWN;
  return {patch, y, column, x};
}

DEVICE Point moved(const Point& at, Index down, Index across, Index channels) {
  return {at[BATCH], at[ROW] + down, at[COLUMN] + channels, at[K] + across};
}

DEVICE Point window_of(const Point& at) { return {at[BATCH], at[ROW] * STRIDE_Y, at[COLUMN], at[K] * STRIDE_X}; }

// Visits the vectors of ROWS by PIXELS pixels that this thread copies to shared memory. They lie in one column of pixels.
template <class T, int ROWS, int PIXELS, int STRIDE, class Visit>
DEVICE void each_vector(const Params& p, const Point& origin, u32 base, Visit visit) {
  constexpr int ROWS_AT_ONCE = 32 / PIXELS, PITCH = PIXELS * PIXEL_BYTES;  // the rows that the block copies in one step
  const u32 thread = opaque_thread(), vector = thread % VECTORS;
  const u32 x = thread / VECTORS % PIXELS, y = thread / VECTORS / PIXELS;
  const Point start = moved(origin, y, x, 8 * vector);
  if (y >= ROWS_AT_ONCE || start[BATCH] >= p.images || start[COLUMN] >= p.columns) return;
  const u32 to = base + y * PITCH + swizzled<STRIDE>(x, vector);
  const auto* from = T::address(p, locate<T>(p, start));
#pragma unroll
  for (int row = 0; row < ROWS; row += ROWS_AT_ONCE, from += T::row(p, ROWS_AT_ONCE).offset)
    if (row + ROWS_AT_ONCE <= ROWS || row + y < ROWS)
      visit(to + row * PITCH, from, T::contains(p, locate<T>(p, moved(start, row, 0, 0))));
}

template <class Visit> DEVICE void each_input_vector(const Params& p, const Point& origin, u32 base, Visit visit) {
  each_vector<A, HEIGHT, WIDTH, STRIDE_X>(p, window_of(origin), base, visit);
}

// As L2 is coherent, it may fetch the first patch while the previous kernel runs.
DEVICE void prefetch_vector(u32, const void* from, bool is_inside) {
  if (is_inside) prefetch_to_l2(from);
}

// Exchanges the second half of one word with the first half of the other.
DEVICE void transpose_halves(u32& a, u32& b) {
  const auto x = reinterpret<Vec<u16, 2>>(a), y = reinterpret<Vec<u16, 2>>(b);
  a = reinterpret<u32>(Vec<u16, 2>{x[0], y[0]}), b = reinterpret<u32>(Vec<u16, 2>{x[1], y[1]});
}

// The two taps of an MMA are horizontal neighbours. An odd last tap is paired with the one below it, if there is one.
struct TapPair {
  int y, x;
  DEVICE bool is_across() const { return x + 1 < TAPS_X; }
  DEVICE bool has_second() const { return is_across() || y + 1 < BAND_TAPS; }
  DEVICE TapPair second() const { return {y + !is_across(), x + is_across()}; }
};

// Slides a warp down the input at `base`, reading each band once for all the outputs that use it. It calls
// multiply(inputs, tile, taps) for each MMA tile and pair of taps, and finish(tile) after a tile's last pair.
// The fragments have pixels along M and channels along K, or if TRANSPOSED the other way round.
template <bool TRANSPOSED, class Multiply, class Finish> DEVICE void slide(u32 base, u32 thread, Multiply multiply, Finish finish) {
  constexpr int HALO = (BAND_TAPS - 1) * DILATION_Y, BANDS = (MMA_M / FOLD - 1) * STRIDE_Y + HALO + 1;
  const u32 lane = thread % 32, is_second = TRANSPOSED ? lane / 8 % 2 : lane / 16, below = is_second * DILATION_Y * BAND_BYTES;
  const u32 own = TRANSPOSED ? lane / 16 * 8 + lane % 8 : lane % 16;  // of the MMA's pixels
  u32 starts[ceil_div(TAPS_X, 2)];
#pragma unroll
  for (int x = 0; x < TAPS_X; x += 2) {
    const bool is_across = TapPair{0, x}.is_across();
    const u32 pixel = own % ACROSS * STRIDE_X + (x + is_across * is_second) * DILATION_X;
    const u32 top = base + own / ACROSS * MMA_M * STRIDE_Y * ROW_BYTES + !is_across * below;
    starts[x / 2] = opaque(top + swizzled<STRIDE_X>(pixel, thread / 32));
  }
#pragma unroll
  for (int band = 0; band < BANDS; ++band) {
#pragma unroll
    for (int x = 0; x < TAPS_X; x += 2) {
      const bool is_across = TapPair{0, x}.is_across(), leaves_patch = !is_across && band + DILATION_Y >= BANDS;
      Vec<Vec<u32, 4>, FOLD> inputs;
#pragma unroll
      for (int row = 0; row < FOLD; ++row)
        inputs[row] = load_matrices<TRANSPOSED>(starts[x / 2] - leaves_patch * below + band * BAND_BYTES + row * ROW_BYTES);
      if constexpr (FOLD == 2)
#pragma unroll
        for (int i = 0; i < 4; ++i) transpose_halves(inputs[0][i], inputs[FOLD - 1][i]);
#pragma unroll
      for (int y = 0; y < BAND_TAPS; y += is_across ? 1 : 2) {
        const int top = band - y * DILATION_Y;
        if (top >= 0 && top % STRIDE_Y == 0 && top / STRIDE_Y < MMA_M / FOLD) multiply(inputs, top / STRIDE_Y, TapPair{y, x});
      }
    }
    if (band >= HALO && (band - HALO) % STRIDE_Y == 0) finish((band - HALO) / STRIDE_Y);
  }
}
