// 2D fprop of a 16-bit image with few channels, on the tensor cores of sm_80 and newer. A persistent thread block keeps
// one slice of the filters in shared memory, and loops over patches: tiles of PATCH_HEIGHT by 16 output pixels.
//
//   Load      the next patch's input goes to registers, and after the MMAs to the other of two buffers.
//   MMA       image rows are packed in shared memory, so the elements under one filter row are contiguous, and each
//             lane reads its A fragments straight from there. wgmma spares the loads of the filter's fragments.
//   Epilogue  see epilogue.cuh. An MMA tile is one row of 16 output pixels. With pooling, the block pools the whole
//             patch, and patches overlap as the windows do.
//
// Expects what epilogue.cuh expects, MMA_INSTRUCTION or WGMMAS_FROM_REGISTERS, ACCUMULATOR_REGISTER, and:
//   A   the input, indexed by (patch, image row, -, element of the row)
//   B   the filter, indexed by (-, filter row, filter, element under that row)
//   WARPS, BLOCKS_PER_SM, SMEM_BYTES, TAPS_Y, STRIDE_Y, DILATION_Y
//   PIXEL_STEP, WINDOW_ELEMENTS    the elements between two outputs' windows, and under one filter row
//   Params::slices, patches and blocks_per_slice
#include "epilogue.cuh"

constexpr int THREADS = 32 * WARPS, PATCH_HEIGHT = WARPS * MMA_M;
// A patch's input has HEIGHT rows of LENGTH elements. K is cut into vectors of 8 elements, two for each MMA.
constexpr int HEIGHT = (PATCH_HEIGHT - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int LENGTH = 15 * PIXEL_STEP + WINDOW_ELEMENTS;
constexpr int WINDOW_VECTORS = ceil_div(WINDOW_ELEMENTS, 8), K_STEPS = ceil_div(TAPS_Y * WINDOW_VECTORS, 2);
constexpr int STEP_BYTES = 16 * 128;  // of the filter, which has room for 64 columns
constexpr int ROW_BYTES = 16 * ceil_div(LENGTH + 7, 8), PATCH_BYTES = HEIGHT * ROW_BYTES;

// The layout of shared memory, which the kernel addresses by offset.
struct SharedStorage {
  char staging[WARPS][WARP_STAGING_BYTES];
  char filter[K_STEPS][STEP_BYTES];
  char patches[2][PATCH_BYTES];
};
constexpr u32 FILTER = sizeof(SharedStorage::staging), PATCHES = FILTER + sizeof(SharedStorage::filter);

static_assert(sizeof(SharedStorage) == SMEM_BYTES, "few_channels.py lays out shared memory differently");
static_assert(sizeof(A::Type) == 2 && MMA_M_STRIDE == 16 && WARP_COLUMNS <= 64 && WARPS % 4 == 0 && FILTER % 1024 == 0);
static_assert(PIXEL_STEP % 2 == 0, "lanes read aligned pairs of elements");

// The offset of 8 filters' weights for one k, as wgmma's 128-byte swizzle has them.
DEVICE u32 weights_at(u32 k, u32 n8) { return FILTER + 128 * k + 16 * (n8 ^ k % 8); }

// Copies the filter to shared memory. Nothing hides this, so all its loads are in flight at once.
DEVICE void stage_filter(const Params& p, Index first_column) {
  Vec<B::Type, 8> weights[ceil_div(16 * K_STEPS, THREADS)][WARP_COLUMNS / 8];
  const auto each_vector = [&](auto visit) {
#pragma unroll
    for (u32 first = 0; first < 16 * K_STEPS; first += THREADS)
#pragma unroll
      for (int n8 = 0; n8 < WARP_COLUMNS / 8; ++n8) visit(weights[first / THREADS][n8], first + thread_index(), n8);
  };
  each_vector([&](auto& vector, u32 k, int n8) {
    const Index y = k / (8 * WINDOW_VECTORS), element = k % (8 * WINDOW_VECTORS), column = first_column + 8 * n8;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      vector[i] = load<B, 1>(p, {0, y, column + i, element}, y < TAPS_Y && element < WINDOW_ELEMENTS && column + i < p.columns)[0];
  });
  each_vector([](const auto& vector, u32 k, int n8) {
    if (k < 16 * K_STEPS) write(shared(weights_at(k, n8)), vector);
  });
}

// A thread's part of a patch's input, which is held in registers while the previous patch is multiplied.
struct PatchLoader {
  static constexpr int ROWS_AT_ONCE = THREADS >= LENGTH ? THREADS / LENGTH : 1, ACROSS = ceil_div(LENGTH, THREADS);
  u32 items[ACROSS][ceil_div(HEIGHT, ROWS_AT_ONCE)];

  // Visits each column of the input that this thread loads: its registers, its first row, and its place in a row.
  template <class Visit> DEVICE void each_column(Visit visit) {
    const u32 thread = opaque(thread_index()), top = thread / LENGTH;
#pragma unroll
    for (int i = 0; i < ACROSS; ++i)
      if (top < ROWS_AT_ONCE && thread % LENGTH + i * THREADS < LENGTH)
        visit(items[i], top, thread % LENGTH + i * THREADS);
  }

  DEVICE void fetch(const Params& p, Index patch) {
    each_column([&](u32* column, Index top, Index element) {
      const auto place = locate<A>(p, {patch, top, 0, element});
      const A::Type* from = A::address(p, place);
#pragma unroll
      for (int y = 0; y < HEIGHT; y += ROWS_AT_ONCE, from += A::row(p, ROWS_AT_ONCE).offset) {
        const bool is_inside = (y + ROWS_AT_ONCE <= HEIGHT || top + y < HEIGHT) && A::contains(p, place.plus(A::row(p, y)));
        column[y / ROWS_AT_ONCE] = is_inside ? from->bits : 0;
      }
    });
  }

  DEVICE void stage(u32 to) {
    each_column([&](u32* column, u32 top, u32 element) {
#pragma unroll
      for (int y = 0; y < HEIGHT; y += ROWS_AT_ONCE)
        if (y + ROWS_AT_ONCE <= HEIGHT || top + y < HEIGHT)
          write(shared(to + (top + y) * ROW_BYTES + 2 * element), u16(column[y / ROWS_AT_ONCE]));
    });
  }
};

// With wgmma, one patch's math is too short to hide the next one's way from memory.
DEVICE void prefetch_patch(const Params& p, Index patch) {
  constexpr int POINTS = ceil_div(LENGTH, 32) + 1;  // in a row, at most 64 bytes apart
  if (const u32 n = thread_index(); n < HEIGHT * POINTS) {
    const auto place = locate<A>(p, {patch, Index(n / POINTS), 0, Index(n % POINTS * (LENGTH - 1) / (POINTS - 1))});
    if (A::contains(p, place)) prefetch_to_l2(A::address(p, place));
  }
}

using Accumulators = float[MMA_M][WARP_COLUMNS / 2];

// A lane's A fragments of one K step.
DEVICE Vec<Vec<u32, 4>, MMA_M> fragments(u32 patch, u32 thread, int step) {
  const u32 lane = thread % 32;
  const char* const first =
      shared(patch + thread / 32 * MMA_M * STRIDE_Y * ROW_BYTES + lane / 4 * 2 * PIXEL_STEP + lane % 4 * 4);
  // Elements past the window are masked, not just given zero weights: they may be infinite.
  const int left = WINDOW_ELEMENTS - 8 * (WINDOW_VECTORS - 1) - 2 * int(lane % 4);
  const u32 last_mask = left > 1 ? ~0u : left == 1 ? 0xFFFF : 0;
  Vec<Vec<u32, 4>, MMA_M> a{};
#pragma unroll
  for (int i = 0; i < 4 * MMA_M; ++i) {
    const int y = (2 * step + i / 2 % 2) / WINDOW_VECTORS, vector = (2 * step + i / 2 % 2) % WINDOW_VECTORS;
    const int offset = (i / 4 * STRIDE_Y + y * DILATION_Y) * ROW_BYTES + i % 2 * 16 * PIXEL_STEP + 16 * vector;
    if (y < TAPS_Y) a[i / 4][i % 4] = read<u32>(first + offset) & (vector + 1 < WINDOW_VECTORS ? ~0u : last_mask);
  }
  return a;
}

#ifdef WGMMAS_FROM_REGISTERS
#include "hopper_prelude.cuh"
#include "matrix_descriptor.cuh"

struct Weights {
  using Type = B::Type;
  static constexpr Side MAJOR = COLUMN;
};

constexpr bool USES_WGMMA = true;
DEVICE void publish_filter() { fence_proxy_async(); }

DEVICE void multiply(Accumulators& acc, u32 patch) {
  const u32 thread = opaque(thread_index());
  const auto fence_accumulators = [&] {
#pragma unroll
    for (int i = 0; i < MMA_M * WARP_COLUMNS / 2; ++i) fence_operand(acc[i % MMA_M][i / MMA_M]);
  };
  Vec<Vec<u32, 4>, MMA_M> a[K_STEPS];
#pragma unroll
  for (int step = 0; step < K_STEPS; ++step) a[step] = fragments(patch, thread, step);
  const u64 descriptor = matrix_descriptor<128>(FILTER, 0, 0, 1024);
  fence_accumulators(), wgmma_fence();
#pragma unroll
  for (int step = 0; step < K_STEPS; ++step)
#pragma unroll
    for (int m = 0; m < MMA_M; ++m) wgmma_from_registers<Weights>(acc[m], a[step][m], descriptor + (step * STEP_BYTES >> 4));
  wgmma_commit(), wgmma_wait<0>(), fence_accumulators();
}
#else
constexpr bool USES_WGMMA = false;
DEVICE void publish_filter() {}

DEVICE void multiply(Accumulators& acc, u32 patch) {
  const u32 thread = opaque(thread_index()), lane = thread % 32;
#pragma unroll
  for (int step = 0; step < K_STEPS; ++step) {
    const auto a = fragments(patch, thread, step);
#pragma unroll
    for (int n16 = 0; n16 < WARP_COLUMNS / 16; ++n16) {
      const auto b = load_matrices<true>(weights_at(lane % 16, 2 * n16 + lane / 16) + step * STEP_BYTES);
#pragma unroll
      for (int m = 0; m < MMA_M; ++m) {
        mma<A::Type, B::Type>(&acc[m][8 * n16], a[m], b[0], b[1]);
        mma<A::Type, B::Type>(&acc[m][8 * n16 + 4], a[m], b[2], b[3]);
      }
    }
  }
}
#endif

KERNEL(THREADS, BLOCKS_PER_SM) {
  Index patch = block_index();
  const Index column = take(patch, p.slices) * WARP_COLUMNS;
  await_previous_kernel();
  PatchLoader loader;
  loader.fetch(p, patch);
  stage_filter(p, column), publish_filter();
  loader.stage(PATCHES);

#pragma unroll 1
  for (u32 buffer = 0; patch < p.patches; patch += p.blocks_per_slice, buffer ^= 1) {
    sync_block();
    const int warp = shuffle(thread_index() / 32, 0);  // the shuffle tells the compiler that this is warp-uniform
    WarpEpilogue warp_epilogue{p, patch, 16 * MMA_M * warp, column, u32(warp * WARP_STAGING_BYTES)};
    warp_epilogue.fetch();
    loader.fetch(p, smaller<Index>(patch + p.blocks_per_slice, p.patches - 1));
    if (USES_WGMMA) prefetch_patch(p, smaller<Index>(patch + 2 * p.blocks_per_slice, p.patches - 1));
    Accumulators acc{};
    multiply(acc, PATCHES + buffer * PATCH_BYTES);
    loader.stage(PATCHES + (buffer ^ 1) * PATCH_BYTES);
    warp_epilogue.finish(acc);
    each_output([&]<class T>(T) {
      if constexpr (T::KIND == POOLED)
        sync_block(), T::template pool<THREADS>(p, opaque(thread_index()), 0, {patch, 0, column, 0}, p.rows, WARP_COLUMNS);
    });
  }
}
