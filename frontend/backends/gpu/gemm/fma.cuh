// A GEMM on the CUDA cores, in any type: C = epilogue(A B), with one tile for each thread block.
//
//   Mainloop  each thread accumulates THREAD_ROWS by THREAD_COLUMNS, an outer product for each k. A small tile has
//             threads for several SLICES, which take the values of k in turn (sliced-K).
//   Epilogue  each thread finishes its own accumulators, WIDTH columns at a time.
//
// Expects what multistage.cuh expects, Accumulator, epilogue(), THREAD_ROWS, THREAD_COLUMNS, WIDTH, BLOCKS_PER_SM and
// SMEM_BYTES.
#include "multistage.cuh"

constexpr int THREADS_N = TILE_COLUMNS / THREAD_COLUMNS, THREADS_M = TILE_ROWS / THREAD_ROWS, HEIGHT = 4;
constexpr int SLICE_THREADS = THREADS_M * THREADS_N, SLICES = THREADS / SLICE_THREADS;

static_assert(STAGES * STAGE_BYTES == SMEM_BYTES, "fma.py lays out shared memory differently");
static_assert(THREADS % SLICE_THREADS == 0 && THREAD_ROWS % HEIGHT == 0 && THREAD_COLUMNS % WIDTH == 0);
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

// Adds up the slices' accumulators through the stages' memory. Each thread then finishes a few runs of WIDTH columns.
template <class Finish> DEVICE void add_slices(int slice, const auto& each_run, Finish finish) {
  using Run = Vec<Accumulator, WIDTH>;
  constexpr int RUNS = TILE_ROWS * TILE_COLUMNS / WIDTH;
  static_assert(SLICES == 1 || (SLICES * RUNS * sizeof(Run) <= SMEM_BYTES && RUNS % THREADS == 0 && sizeof(Run) <= 16));
  const auto cell = [](int slice, int run) { return shared((slice * RUNS + run) * sizeof(Run)); };
  await_copies<0>(), sync_block();
  each_run([&](int down, int across, const Run& sums) { write(cell(slice, (down * TILE_COLUMNS + across) / WIDTH), sums); });
  sync_block();
#pragma unroll
  for (int first = 0; first < RUNS; first += THREADS) {
    const u32 run = first + thread_index();
    Run total{};
#pragma unroll
    for (int other = 0; other < SLICES; ++other) {
      const auto sums = read<Run>(cell(other, run));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) total[i] = add(total[i], sums[i]);
    }
    finish(run * WIDTH / TILE_COLUMNS, run * WIDTH % TILE_COLUMNS, total);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  if (is_spare_block(p)) return;
  const int slice = SLICES > 1 ? u32(thread_index()) / SLICE_THREADS : 0, thread = thread_index() - slice * SLICE_THREADS;
  const int row = thread / THREADS_N * HEIGHT, column = thread % THREADS_N * WIDTH;
  Vec<Accumulator, WIDTH> acc[THREAD_ROWS][THREAD_COLUMNS / WIDTH]{};
  mainloop<SLICES, 2>(p, work_tile_at(p, block_index()), [&](u32 a_tile, u32 b_tile, int k) {
    const auto a = load_runs<A, HEIGHT, THREAD_ROWS, THREADS_M * HEIGHT>(a_tile + LoaderA::offset(row, slice, 0, k));
    const auto b = load_runs<B, WIDTH, THREAD_COLUMNS, THREADS_N * WIDTH>(b_tile + LoaderB::offset(column, slice, 0, k));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS; ++j) acc[i][j / WIDTH][j % WIDTH] += a[i] * b[j];
  });

  const WorkTile work = work_tile_at(p, opaque(block_index()));  // recomputed, to spare registers in the mainloop
  const auto finish = [&](Index down, Index across, const auto& sums) {
    const Point at{work.output_batch, work.origin[ROW] + down, work.origin[COLUMN] + across, 0};
    epilogue(Memory<WIDTH>{p, at, at[ROW] < work.row_end && at[COLUMN] < p.columns}, sums);
  };
  const auto each_run = [&](auto visit) {
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS / WIDTH; ++j)
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i)
        visit(row + i / HEIGHT * THREADS_M * HEIGHT + i % HEIGHT, column + j * THREADS_N * WIDTH, acc[i][j]);
  };
  if constexpr (SLICES > 1) add_slices(slice, each_run, finish);
  else each_run(finish);
}
