// 2D convolution with groups of 1, 2, 4 or 8 channels, on tensor cores. For one tap, a vector of 8 channels is multiplied
// by a block-diagonal matrix, and two taps fill the K of one mma.sync. Each warp keeps its vector's matrices in registers.
//
//   Load      cp.async brings the patch's input to shared memory.
//   MMA       each warp slides down the patch, and writes finished accumulators to shared memory.
//   Epilogue  threads read them back as whole vectors, while the next patch loads.
//
// Depthwise matrices are nearly all zeros. A FOLD of 2 halves that waste: two image rows form one band, in which the even
// channels of both rows make one part and the odd channels another. Each part acts as a vector whose matrices have
// 2x2 blocks, and there are half as many vertical taps. Without folding, a band is one image row.
//
// Expects what grouped_patches.cuh expects, BLOCKS_PER_SM, SMEM_BYTES, and:
//   epilogue()   the output, indexed as the input is
//   B            the filter, indexed by (tap y, tap x, filter, channel of the group)
#include "grouped_patches.cuh"

// The layout of shared memory, which the kernel addresses by offset.
struct SharedStorage {
  char input[HEIGHT][ROW_BYTES];
  float accumulators[DOWN * ACROSS][VECTORS][8];
};
static_assert(sizeof(SharedStorage) == SMEM_BYTES, "grouped_mma.py lays out shared memory differently");
static_assert(FOLD == 1 || (FOLD == 2 && MMA_M % 2 == 0));
static_assert(FOLD == 1 || (CHANNELS == 1 && STRIDE_Y == 1 && DILATION_Y == 1 && TAPS_Y % 2 == 1));

using Filter = Vec<Vec<Vec<u32, TAPS_X>, BAND_TAPS>, FOLD>;

// Where accumulators wait for the epilogue. The two 16-byte halves of 4 pixels' vectors are laid out like 8 pixels.
DEVICE char* accumulators_at(u32 pixel, u32 vector, u32 half) {
  return shared(u32(sizeof(SharedStorage::input)) + pixel / 4 * 8 * PIXEL_BYTES + swizzled<1>(pixel % 4 + 4 * half, vector));
}

// A lane's B fragment of one tap's matrix: the weights from two neighbouring input channels to one output channel.
DEVICE u32 load_weights(const Params& p, Index first_column, int part, int y, int x) {
  constexpr u32 BLOCK = CHANNELS == 1 ? 2 : CHANNELS;
  const u32 thread = thread_index(), input = thread % 4 * 2, output = thread / 4 % 8;
  const Index column = smaller<Index>(first_column + thread / 4 / FOLD * FOLD + part, p.columns - 1);
  const u32 is_wanted = input / BLOCK == output / BLOCK, is_odd = output % 2;
  if constexpr (CHANNELS > 1) return reinterpret<u32>(load<B, 2>(p, {y, x, column, Index(input % BLOCK)}, is_wanted));
  // The factor puts a weight in the low half of the word, in the high half, or in neither.
  const auto weight = [&](int y, u32 factor) {
    return within(y, TAPS_Y) ? B::address(p, locate<B>(p, {y, 0, column, 0}))[B::row(p, x).offset].bits * factor : 0;
  };
  const u32 on_diagonal = weight(FOLD * y, is_wanted << 16 * is_odd);
  if constexpr (FOLD == 1) return on_diagonal;
  return weight(2 * y - 1, is_wanted & is_odd) + on_diagonal + weight(2 * y + 1, (is_wanted & ~is_odd) << 16);
}

DEVICE void multiply(const Filter& filter) {
  const u32 thread = opaque_thread(), lane = thread % 32;
  float acc[MMA_M / FOLD][FOLD][4]{};
  const auto add_taps = [&](const auto& inputs, int tile, TapPair taps) {
#pragma unroll
    for (int part = 0; part < FOLD; ++part) {
      const u32 second = taps.has_second() ? filter[part][taps.second().y][taps.second().x] : 0;
      mma<A::Type, B::Type>(acc[tile][part], inputs[part], filter[part][taps.y][taps.x], second);
    }
  };
  // A lane holds two channels of two pixels, one in each half of the MMA's 16 rows.
  char* const outputs = accumulators_at(lane / 4, thread / 32, lane / 2 % 2) + lane % 2 * 8;
  slide<false>(0, thread, add_taps, [&](int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int row = 0; row < FOLD; ++row) {
        const int i = 2 * half + row, pixel = half * (ACROSS == 8 ? 8 * MMA_M : 8) + (tile * FOLD + row) * ACROSS;
        const Vec<float, 2> pair{acc[tile][0][i], FOLD == 1 ? acc[tile][0][i + 1] : acc[tile][FOLD - 1][i]};
        write(outputs + pixel * 2 * PIXEL_BYTES, pair);
      }
  });
}

DEVICE Vec<float, 8> direct_convolution(const Params& p, const Point& at) {
  Vec<float, 8> acc{};
#pragma unroll 1
  for (u32 step = 0; step < TAPS_Y * TAPS_X * CHANNELS; ++step) {
    const Index channel = step % CHANNELS, x = step / CHANNELS % TAPS_X, y = step / CHANNELS / TAPS_X;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Point seen = moved(window_of(at), y * DILATION_Y, x * DILATION_X, i / CHANNELS * CHANNELS + channel);
      acc[i] += widen(load<A, 1>(p, seen)[0]) * widen(load<B, 1>(p, {y, x, at[COLUMN] + i, channel})[0]);
    }
  }
  return acc;
}

// Runs the epilogue. A thread takes one vector of channels, in one column of pixels.
DEVICE void finish(const Params& p, const Point& origin) {
  const u32 thread = opaque_thread(), vector = thread % VECTORS, pixel = thread / VECTORS;
  Point at = moved(origin, pixel / ACROSS, pixel % ACROSS, 8 * vector);
  if (at[K] >= p.width || at[COLUMN] >= p.columns) return;
  const Index end = smaller<Index>(p.height, origin[ROW] + DOWN);
#pragma unroll
  for (int step = 0; step < DOWN * ACROSS; step += 32, at[ROW] += 32 / ACROSS) {
    if (at[ROW] >= end) return;
    const auto half = [&](u32 n) { return read<Vec<float, 4>>(accumulators_at(pixel, vector, n) + step * 2 * PIXEL_BYTES); };
    const auto acc = reinterpret<Vec<float, 8>>(Vec<Vec<float, 4>, 2>{half(0), half(1)});
    // An infinity or NaN also meets the matrices' zeros, which spoils the other groups of its vector. The loop below
    // recomputes such outputs without tensor cores.
    if (!(fabs(acc[0]) < infinity() && fabs(acc[FOLD - 1]) < infinity())) break;
    epilogue(Memory<8>{p, at}, acc);
  }
#pragma unroll 1
  for (; at[ROW] < end; at[ROW] += 32 / ACROSS) epilogue(Memory<8>{p, at}, direct_convolution(p, at));
}

// The input has one buffer: an SM's other thread blocks hide its latency better than a second buffer would.
KERNEL(32 * VECTORS, BLOCKS_PER_SM) {
  Index patch = block_index();
  const Index column = take(patch, p.slices) * VECTORS * 8;
  const auto fetch = [&](Index patch) { each_input_vector(p, origin_of(p, patch, column), 0, copy_async<16>), commit_copies(); };
  each_input_vector(p, origin_of(p, patch, column), 0, prefetch_vector);
  await_previous_kernel();
  fetch(patch);

  Filter filter;
#pragma unroll
  for (int n = 0; n < FOLD * BAND_TAPS * TAPS_X; ++n) {
    const int x = n % TAPS_X, y = n / TAPS_X % BAND_TAPS, part = n / TAPS_X / BAND_TAPS;
    filter[part][y][x] = opaque(load_weights(p, column, part, y, x));
  }

#pragma unroll 1
  for (Point origin; origin = origin_of(p, patch, column), origin[BATCH] < p.images; patch += p.blocks_per_slice) {
    await_copies<0>(), sync_block();
    if (column + thread_index() / 32 * 8 < p.columns) multiply(filter);
    sync_block();
    fetch(patch + p.blocks_per_slice);
    finish(p, origin);
  }
}
