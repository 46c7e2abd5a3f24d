// A GEMM on the tensor cores of sm_80 and newer: C = epilogue(A B), with one tile for each thread block.
//
//   Mainloop  each warp accumulates 16 * MMA_M rows by WARP_COLUMNS with ldmatrix and mma.sync.
//   Epilogue  each warp finishes its own accumulators, staging in the shared memory that the pipeline has left.
//
// Expects what multistage.cuh and epilogue.cuh expect, MMA_INSTRUCTION, ACCUMULATOR_REGISTER and SMEM_BYTES.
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

// Loads 16 rows of A, or 16 columns of B, by MMA_K, in the register order that mma.sync takes.
template <class T, class Loader> DEVICE Vec<u32, 4> load_fragments(u32 tile, int outer, int k) {
  const int matrix_row = thread_index() % 8, low = thread_index() / 8 % 2, high = thread_index() / 16 % 2;
  outer += 8 * (same<T, A> ? low : high), k += MMA_K / 2 * (same<T, A> ? high : low);
  const u32 offset = T::MAJOR == K ? Loader::offset(outer + matrix_row, k) : Loader::offset(outer, k + matrix_row);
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
  mainloop<MMA_K>(p, work, [&](u32 a_tile, u32 b_tile, int k) {
    Vec<u32, 4> a[MMA_M];
#pragma unroll
    for (int i = 0; i < MMA_M; ++i) a[i] = load_fragments<A, LoaderA>(a_tile, row + 16 * i, k);
#pragma unroll
    for (int j = 0; j < WARP_COLUMNS; j += 16) {
      const auto b = load_fragments<B, LoaderB>(b_tile, column + j, k);
#pragma unroll
      for (int i = 0; i < MMA_M; ++i) {
        mma<A::Type, B::Type>(&acc[i][j / 2], a[i], b[0], b[1]);
        mma<A::Type, B::Type>(&acc[i][j / 2 + 4], a[i], b[2], b[3]);
      }
    }
  });

  await_copies<0>(), sync_block();  // the epilogue's staging buffers alias the pipeline's stages
  WarpEpilogue warp_epilogue{p, work.output_batch, work.origin[ROW] + row, work.origin[COLUMN] + column,
                             u32(warp * WARP_STAGING_BYTES), work.row_end};
  warp_epilogue.fetch();
  warp_epilogue.finish(acc);
}
