// The gradient of a 3x3 filter on Hopper, with one load of x for all nine taps. A thread block sums 64 filters by
// 64 channels over its share of the steps. A step is a strip of two rows of dy, and the four rows of x around it.
//
//   Producer   one thread loads the rows with TMA into a ring of STAGES.
//   Consumers  each warpgroup has a row of the filter. K is 8 pixels of each of two image rows. N is the row's three taps:
//              the same rows of x, each starting one pixel later. The swizzle depends only on the address.
//
// Expects Type, STRIP, STAGES, SMEM_BYTES, the macros of hopper_prelude.cuh, and:
//   Params::dy and x   tensor maps by (channel, x, y, image), whose boxes are one row of a strip
//   Partials           indexed by (split, filter, channel, tap)
//   Params::channel_tiles, filter_tiles, splits, steps, strips, row_pairs, top and left (the padding)
#include "hopper_prelude.cuh"
#include "matrix_descriptor.cuh"

constexpr u32 PIXEL_BYTES = 128, DY_PITCH = STRIP * PIXEL_BYTES, X_PITCH = DY_PITCH + 8 * PIXEL_BYTES;
constexpr u32 FIRST_X = 2 * DY_PITCH, STAGE_BYTES = FIRST_X + 4 * X_PITCH, FULL = STAGES * STAGE_BYTES, EMPTY = FULL + 8 * STAGES;
constexpr int PREFETCHED_STEPS = 2;
static_assert(STRIP % 8 == 0 && STAGES >= 2 && sizeof(Type) == 2);
static_assert(EMPTY + 8 * STAGES == SMEM_BYTES, "sliding_wgrad.py lays out shared memory differently");

struct Operand {
  using Type = ::Type;
  static constexpr Side MAJOR = COLUMN;
};

// The leading offset leads to the next tap, and the stride to the next image row.
DEVICE u64 descriptor(u32 start, u64 pitch) { return matrix_descriptor<128>(start, 0, PIXEL_BYTES, pitch); }

// Visits the block's steps, with the stage of each and the parity of its mbarriers' phase.
template <class Visit> DEVICE void each_step(const Params& p, Index split, Visit visit) {
  u32 stage = 0, phase = 0;
#pragma unroll 1
  for (Index step = split; step < p.steps; step += p.splits) {
    visit(step, stage, phase);
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
}

// Visits a step's boxes, each with its offset in a stage.
template <class Visit> DEVICE void each_box(const Params& p, Index step, int filter, int channel, Visit visit) {
  const int x = take(step, p.strips) * STRIP, y = take(step, p.row_pairs) * 2, image = step;
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    if (row < 2) visit(row * DY_PITCH, p.dy, Vec<int, 4>{filter, x, y + row, image});
    visit(FIRST_X + row * X_PITCH, p.x, Vec<int, 4>{channel, x - int(p.left), y + row - int(p.top), image});
  }
}

DEVICE void produce(const Params& p, Index split, int filter, int channel) {
  each_step(p, split, [&](Index step, u32 stage, u32 phase) {
    const u32 full = FULL + 8 * stage;
    mbarrier_wait(EMPTY + 8 * stage, phase ^ 1);
    mbarrier_arrive_expect_tx(full, (2 * STRIP + 4 * (STRIP + 2)) * PIXEL_BYTES);
    each_box(p, step, filter, channel, [&](u32 to, auto& map, auto at) { tma_load(stage * STAGE_BYTES + to, map, full, at); });
  });
}

DEVICE void consume(const Params& p, Index split, Index filter, Index channel, int warp) {
  const int lane = thread_index() % 32, tap_y = warp / 4;
  float acc[96];
#pragma unroll
  for (int i = 0; i < 96; ++i) acc[i] = 0, fence_operand(acc[i]);
  each_step(p, split, [&](Index step, u32 stage, u32 phase) {
    mbarrier_wait(FULL + 8 * stage, phase);
    const u64 a = descriptor(stage * STAGE_BYTES, DY_PITCH), b = descriptor(stage * STAGE_BYTES + FIRST_X + tap_y * X_PITCH, X_PITCH);
    wgmma_fence();
#pragma unroll
    for (u32 offset = 0; offset < DY_PITCH; offset += 8 * PIXEL_BYTES) wgmma<Operand, Operand>(acc, a + offset / 16, b + offset / 16, true);
    wgmma_commit();
    wgmma_wait<1>();
    if (step != split && lane == 0) mbarrier_arrive(EMPTY + 8 * ((stage ? stage : STAGES) - 1));
  });
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < 96; ++i) fence_operand(acc[i]);
#pragma unroll
  for (int i = 0; i < 96; i += 2) {
    const Point at{split, filter + warp % 4 * 16 + lane / 4 + i / 2 % 2 * 8, channel + i / 4 % 8 * 8 + lane % 4 * 2, 3 * tap_y + i / 32};
    store<Partials>(p, at, Vec<float, 2>{acc[i], acc[i + 1]});
  }
}

KERNEL(512, 1) {
  const int warp = shuffle(thread_index() / 32, 0);  // the shuffle tells the compiler that this is warp-uniform
  Index split = block_index();
  const Index channel = take(split, p.channel_tiles) * 64, filter = take(split, p.filter_tiles) * 64;
  if (thread_index() < STAGES) mbarrier_init(FULL + 8 * thread_index(), 1), mbarrier_init(EMPTY + 8 * thread_index(), 12);
  if (thread_index() == 32) prefetch_tensor_map(p.dy), prefetch_tensor_map(p.x);
  sync_block();
  // L2 is coherent, so it may fetch the first steps while the previous kernel runs.
  if (const Index step = split + thread_index() * p.splits; thread_index() < PREFETCHED_STEPS && step < p.steps)
    each_box(p, step, filter, channel, [](u32, auto& map, auto at) { tma_prefetch(map, at); });
  await_previous_kernel();
  if (warp >= 4) consume(p, split, filter, channel, warp - 4);
  else if (thread_index() == 0) produce(p, split, filter, channel);
}
