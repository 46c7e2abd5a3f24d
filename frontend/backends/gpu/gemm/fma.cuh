// A GEMM on the CUDA cores, in any type: C = epilogue(A B), with one tile for each thread block.
//
//   Mainloop  each thread accumulates THREAD_ROWS by THREAD_COLUMNS, an outer product for each k.
//   Epilogue  each thread finishes its own accumulators, WIDTH columns at a time.
//
// Expects what multistage.cuh expects, Accumulator, epilogue(), THREAD_ROWS, THREAD_COLUMNS, WIDTH, BLOCKS_PER_SM and
// SMEM_BYTES.
#include "multistage.cuh"

constexpr int THREADS_N = TILE_COLUMNS / THREAD_COLUMNS, THREADS_M = TILE_ROWS / THREAD_ROWS, HEIGHT = 4;

static_assert(STAGES * STAGE_BYTES == SMEM_BYTES, "fma.py lays out shared memory differently");
static_assert(THREADS_M * THREADS_N == THREADS && THREAD_ROWS % HEIGHT == 0 && THREAD_COLUMNS % WIDTH == 0);
static_assert(A::MAJOR == ROW && B::MAJOR == COLUMN, "a thread reads vectors along M and N");

// Loads a thread's COUNT rows or columns. They come in runs of RUN, SPACING apart, interleaved with other threads'.
template <class T, int RUN, int COUNT, int SPACING> DEVICE Vec<Accumulator, COUNT> load_runs(u32 first) {
  using Type = typename T::Type;
  constexpr int PIECE = smaller<int>(RUN, 16 / sizeof(Type));
  Vec<Vec<Accumulator, PIECE>, COUNT / PIECE> pieces;
#pragma unroll
  for (int i = 0; i < COUNT; i += PIECE)
    pieces[i / PIECE] = cast<Accumulator>(read<Vec<Type, PIECE>>(shared(first + (i / RUN * SPACING + i % RUN) * sizeof(Type))));
  return reinterpret<Vec<Accumulator, COUNT>>(pieces);
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  if (is_spare_block(p)) return;
  const int row = thread_index() / THREADS_N * HEIGHT, column = thread_index() % THREADS_N * WIDTH;
  Vec<Accumulator, WIDTH> acc[THREAD_ROWS][THREAD_COLUMNS / WIDTH]{};
  mainloop<1, 2>(p, work_tile_at(p, block_index()), [&](u32 a_tile, u32 b_tile, int k) {
    const auto a = load_runs<A, HEIGHT, THREAD_ROWS, THREADS_M * HEIGHT>(a_tile + LoaderA::offset(row, 0, 0, k));
    const auto b = load_runs<B, WIDTH, THREAD_COLUMNS, THREADS_N * WIDTH>(b_tile + LoaderB::offset(column, 0, 0, k));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS; ++j) acc[i][j / WIDTH][j % WIDTH] += a[i] * b[j];
  });

  const WorkTile work = work_tile_at(p, opaque(block_index()));  // recomputed, to spare registers in the mainloop
#pragma unroll
  for (int j = 0; j < THREAD_COLUMNS / WIDTH; ++j)
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      const Index down = row + i / HEIGHT * THREADS_M * HEIGHT + i % HEIGHT, across = column + j * THREADS_N * WIDTH;
      const Point at{work.output_batch, work.origin[ROW] + down, work.origin[COLUMN] + across, 0};
      epilogue(Memory<WIDTH>{p, at, at[ROW] < work.row_end && at[COLUMN] < p.columns}, acc[i][j]);
    }
}
