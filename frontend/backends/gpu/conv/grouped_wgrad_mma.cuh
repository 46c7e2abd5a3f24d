// 2D wgrad with groups of 1, 2, 4 or 8 channels, on tensor cores, by split-K. An MMA multiplies 8 channels of the input at
// two taps (M) by the same 8 channels of dy (N), over 16 pixels (K). Only the products within a group are kept.
//
//   Load   cp.async brings the next patch's input and dy to the other of two stages.
//   MMA    each warp slides down the patch, and holds the sums of all taps in registers.
//   Store  after its last patch, a block stores its partial sums. Later kernels add up the parts.
//
// Expects what grouped_patches.cuh expects, BLOCKS_PER_SM, SMEM_BYTES, and:
//   B          dy, indexed as the input is
//   Partials0  indexed by (part, weight, filter, -)
#include "grouped_patches.cuh"

struct Stage {
  char input[HEIGHT][ROW_BYTES], gradient[DOWN][ACROSS * PIXEL_BYTES];
};
constexpr u32 GRADIENT = sizeof(Stage::input);
static_assert(2 * sizeof(Stage) == SMEM_BYTES, "grouped_wgrad_mma.py lays out shared memory differently");
static_assert(FOLD == 1);

using Sums = float[TAPS_Y][ceil_div(TAPS_X, 2)][4];  // by the first tap of each pair

template <class Visit> DEVICE void each_patch_vector(const Params& p, const Point& origin, u32 stage, Visit visit) {
  each_input_vector(p, origin, stage, visit);
  each_vector<B, DOWN, ACROSS, 1>(p, origin, stage + GRADIENT, visit);
}

DEVICE void accumulate(Sums& sums, u32 stage) {
  const u32 thread = opaque_thread(), pixel = thread % 16, lower = thread / 16 % 2 * ACROSS * PIXEL_BYTES;
  const u32 first = stage + GRADIENT + pixel / ACROSS * MMA_M * ACROSS * PIXEL_BYTES + swizzled<1>(pixel % ACROSS, thread / 32);
  Vec<u32, 4> gradients[ceil_div(MMA_M, 2)];  // of two MMA tiles each
  const auto fetch = [&](int tile) {
    gradients[tile / 2] = load_matrices<true>(first + tile * ACROSS * PIXEL_BYTES + (tile + 1 < MMA_M) * lower);
  };
  fetch(0);
  slide<true>(stage, thread, [&](const auto& inputs, int tile, TapPair taps) {
    if (tile % 2 && tile + 1 < MMA_M && taps.y == 0 && taps.x == 0) fetch(tile + 1);
    const auto& dy = gradients[tile / 2];
    mma<A::Type, B::Type>(sums[taps.y][taps.x / 2], inputs[0], dy[tile % 2 * 2], dy[tile % 2 * 2 + 1]);
  }, [](int) {});
}

// One weight's sum over a block's patches, without the pixels that pad them.
DEVICE float plain_sum(const Params& p, Index patch, Index channel, Index filter, int y, int x) {
  float sum = 0;
#pragma unroll 1
  for (Point origin; origin = origin_of(p, patch, 0), origin[BATCH] < p.images; patch += p.blocks_per_slice)
#pragma unroll 1
    for (u32 pixel = 0; pixel < DOWN * ACROSS && sum == sum; ++pixel)
      if (const Point at = moved(origin, pixel / ACROSS, pixel % ACROSS, 0); at[ROW] < p.height && at[K] < p.width) {
        const Point seen = moved(window_of(at), y * DILATION_Y, x * DILATION_X, channel);
        sum += widen(load<A, 1>(p, seen)[0]) * widen(load<B, 1>(p, moved(at, 0, 0, filter))[0]);
      }
  return sum;
}

// A lane has the sums of one input channel with two filters, which are wanted if they are of its group.
DEVICE void store_sums(const Params& p, const Sums& sums, Index part, Index column) {
  const u32 lane = thread_index() % 32, own = lane / 4 / CHANNELS * CHANNELS;
  const auto put = [&](int y, int x, u32 filter, float sum) {
    store<Partials0, 1>(p, {part, Index((y * TAPS_X + x) * CHANNELS + lane / 4 % CHANNELS), column + Index(filter), 0}, {sum});
  };
#pragma unroll
  for (int i = 0; i < smaller(CHANNELS, 2); ++i) {
    const u32 filter = CHANNELS == 1 ? own : lane % 4 * 2 + i;
    if (filter / 2 != lane % 4 || filter - own >= CHANNELS) continue;
    bool has_nan = false;
#pragma unroll
    for (int tap = 0; tap < TAPS_Y * TAPS_X; ++tap) {
      const int y = tap / TAPS_X, x = tap % TAPS_X;
      const bool is_below = x + 1 == TAPS_X && x % 2 == 0 && y % 2;
      const float* pair = sums[y - is_below][x / 2] + 2 * (is_below || x % 2);
      const float sum = (CHANNELS == 1 ? filter % 2 : i) ? pair[1] : pair[0];
      put(y, x, filter, sum), has_nan |= sum != sum;
    }
    // A patch beyond dy's edge is padded with zeros, which turn an infinity in the input into NaN.
#pragma unroll 1
    for (int tap = 0; has_nan && tap < TAPS_Y * TAPS_X; ++tap)
      put(tap / TAPS_X, tap % TAPS_X, filter, plain_sum(p, part, column + lane / 4, column + filter, tap / TAPS_X, tap % TAPS_X));
  }
}

KERNEL(32 * VECTORS, BLOCKS_PER_SM) {
  Index part = block_index();
  const Index column = take(part, p.slices) * VECTORS * 8, own_column = column + thread_index() / 32 * 8;
  const auto fetch = [&](Index patch, u32 stage) {
    each_patch_vector(p, origin_of(p, patch, column), stage, copy_async<16>), commit_copies();
  };
  each_patch_vector(p, origin_of(p, part, column), 0, prefetch_vector);
  await_previous_kernel();
  fetch(part, 0);

  Sums sums{};
  u32 stage = 0;
#pragma unroll 1
  for (Index patch = part; origin_of(p, patch, 0)[BATCH] < p.images; patch += p.blocks_per_slice, stage ^= sizeof(Stage)) {
    await_copies<0>(), sync_block();
    fetch(patch + p.blocks_per_slice, stage ^ sizeof(Stage));
    if (own_column < p.columns) accumulate(sums, stage);
  }
  if (own_column < p.columns) store_sums(p, sums, part, own_column);
}
