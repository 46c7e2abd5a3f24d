// A GEMM on the tensor cores of sm_80 and newer: C = epilogue(A B), with one tile for each thread block.
//
//   Mainloop  each warp accumulates 16 * MMA_M rows by WARP_COLUMNS with ldmatrix and mma.sync. Its math LAGS a step
//             behind its loads, so the tensor cores have work while the block meets at a K tile's barrier.
//   Epilogue  each warp finishes its own accumulators, staging in the shared memory that the pipeline has left.
//
// Expects what multistage.cuh and epilogue.cuh expect, LAGS, MMA_INSTRUCTION, ACCUMULATOR_REGISTER and SMEM_BYTES.
#include "epilogue.cuh"
#include "multistage.cuh"

constexpr int MMA_K = 32 / sizeof(A::Type);

union SharedStorage {
  char stages[STAGES][STAGE_BYTES];
  char staging[THREADS / 32][WARP_STAGING_BYTES];
};
static_assert(sizeof(SharedStorage) == SMEM_BYTES, "mma.py lays out shared memory differently");
static_assert(TILE_ROWS * TILE_COLUMNS == THREADS / 32 * 16 * MMA_M * WARP_COLUMNS && MMA_M_STRIDE == 16);
static_assert(sizeof(A::Type) == 2 || (A::MAJOR == K && B::MAJOR == K), "ldmatrix transposes only 16-bit elements");

// Loads 16 rows of A, or 16 columns of B, by MMA_K, in the register order that mma.sync takes. The warp's own
// rows or columns start at `first`.
template <class T, class Loader> DEVICE Vec<u32, 4> load_fragments(u32 tile, int first, int outer, int k) {
  const u32 matrix_row = u32(thread_index()) % 8, low = u32(thread_index()) / 8 % 2, high = u32(thread_index()) / 16 % 2;
  const int own_outer = first + 8 * (same<T, A> ? low : high), own_k = MMA_K / 2 * (same<T, A> ? high : low);
  const u32 offset = T::MAJOR == K ? Loader::offset(own_outer + matrix_row, own_k, outer, k)
                                   : Loader::offset(own_outer, own_k + matrix_row, outer, k);
  auto fragments = load_matrices<T::MAJOR != K>(tile + offset);
  if constexpr (same<typename T::Type, float>)
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[i] = round_to_tf32(fragments[i]);
  return fragments;
}

KERNEL(THREADS, 1) {
  if (is_spare_block(p)) return;
  const WorkTile work = work_tile_at(p, block_index());
  const int warp = thread_index() / 32, warps_across = TILE_COLUMNS / WARP_COLUMNS;
  const int row = warp / warps_across * MMA_M * 16, column = warp % warps_across * WARP_COLUMNS;

  Accumulator acc[MMA_M][WARP_COLUMNS / 2]{};
  Vec<u32, 4> a[MMA_M]{}, b[WARP_COLUMNS / 16]{};
  const auto multiply = [&] {
#pragma unroll
    for (int j = 0; j < WARP_COLUMNS / 16; ++j)
#pragma unroll
      for (int i = 0; i < MMA_M; ++i) {
        mma<A::Type, B::Type>(&acc[i][8 * j], a[i], b[j][0], b[j][1]);
        mma<A::Type, B::Type>(&acc[i][8 * j + 4], a[i], b[j][2], b[j][3]);
      }
  };
  mainloop<MMA_K, TILE_K / MMA_K>(p, work, [&](u32 a_tile, u32 b_tile, int k) {
    if (LAGS) multiply();
#pragma unroll
    for (int i = 0; i < MMA_M; ++i) a[i] = load_fragments<A, LoaderA>(a_tile, row, 16 * i, k);
#pragma unroll
    for (int j = 0; j < WARP_COLUMNS / 16; ++j) b[j] = load_fragments<B, LoaderB>(b_tile, column, 16 * j, k);
    if (!LAGS) multiply();
  });
  if (LAGS && work.k_tiles) multiply();  // the branch keeps the fragments out of the epilogue's registers

  await_copies<0>(), sync_block();  // the epilogue's staging buffers alias the pipeline's stages
  WarpEpilogue warp_epilogue{p, work.output_batch, work.origin[ROW] + row, work.origin[COLUMN] + column,
                             u32(warp * WARP_STAGING_BYTES), work.row_end};
  warp_epilogue.fetch();
  warp_epilogue.finish(acc);
}
