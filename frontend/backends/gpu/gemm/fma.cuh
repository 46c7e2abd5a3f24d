// A GEMM on the CUDA cores, in any type: C = epilogue(A B), with one tile for each thread block.
//
//   Mainloop  each thread accumulates THREAD_ROWS by THREAD_COLUMNS, an outer product for each k. A small tile has
//             threads for several SLICES, which take the values of k in turn (sliced-K).
//   Epilogue  each thread finishes its own accumulators, WIDTH columns at a time. If there are slices, or WIDTH is less
//             than a thread's run of columns, the threads first exchange them through shared memory.
//
// Expects what multistage.cuh expects, Accumulator, epilogue(), THREAD_ROWS, THREAD_COLUMNS, RUN, WIDTH, BLOCKS_PER_SM
// and SMEM_BYTES.
#include "multistage.cuh"

constexpr int THREADS_N = TILE_COLUMNS / THREAD_COLUMNS, THREADS_M = TILE_ROWS / THREAD_ROWS, HEIGHT = 4;
constexpr int SLICE_THREADS = THREADS_M * THREADS_N, SLICES = THREADS / SLICE_THREADS;
constexpr int BAND_ROWS = THREADS_M * HEIGHT;  // a band of the tile has HEIGHT rows of every thread
using Band = Accumulator[SLICES][BAND_ROWS * TILE_COLUMNS];
using Run = Vec<Accumulator, RUN>;

static_assert(STAGES * STAGE_BYTES <= SMEM_BYTES && sizeof(Band) <= SMEM_BYTES, "fma.py lays out shared memory differently");
static_assert(THREADS % SLICE_THREADS == 0 && THREAD_ROWS % HEIGHT == 0 && THREAD_COLUMNS % RUN == 0 && RUN % WIDTH == 0);
static_assert(A::MAJOR == ROW && B::MAJOR == COLUMN, "a thread reads vectors along M and N");

// Loads a thread's COUNT rows or columns. They come in runs of LENGTH, SPACING apart, interleaved with other threads'.
template <class T, int LENGTH, int COUNT, int SPACING> DEVICE Vec<Accumulator, COUNT> load_runs(u32 first) {
  using Type = typename T::Type;
  constexpr int PIECE = smaller<int>(LENGTH, 16 / sizeof(Type));
  Vec<Vec<Accumulator, PIECE>, COUNT / PIECE> pieces;
#pragma unroll
  for (int i = 0; i < COUNT; i += PIECE)
    pieces[i / PIECE] = cast<Accumulator>(read<Vec<Type, PIECE>>(shared(first + (i / LENGTH * SPACING + i % LENGTH) * sizeof(Type))));
  return reinterpret<Vec<Accumulator, COUNT>>(pieces);
}

// Adding zero moves the sums to other registers. If the accumulators themselves were stored as vectors, each would lie
// in the register bank of its element of B, and every FMA would take two cycles.
DEVICE Run copied(Run sums) {
#pragma unroll
  for (int i = 0; i < RUN; ++i) sums[i] = add(sums[i], Accumulator(0));
  return sums;
}

// Adds up the slices' sums of one band in the stages' memory. Neighbouring threads then finish neighbouring columns.
DEVICE void exchange_band(int slice, auto each_run, auto finish) {
  constexpr int CELLS = BAND_ROWS * TILE_COLUMNS;
  const auto cell = [](int slice, int index) { return shared((slice * CELLS + index) * sizeof(Accumulator)); };
  await_copies<0>(), sync_block();
  each_run([&](int down, int across, const Run& sums) { write(cell(slice, down * TILE_COLUMNS + across), sums); });
  sync_block();
#pragma unroll 4
  for (int first = 0; first < CELLS; first += THREADS * WIDTH) {
    const u32 index = first + thread_index() * WIDTH;
    if (CELLS % (THREADS * WIDTH) && index >= CELLS) break;
    auto total = read<Vec<Accumulator, WIDTH>>(cell(0, index));
#pragma unroll
    for (int other = 1; other < SLICES; ++other) {
      const auto sums = read<Vec<Accumulator, WIDTH>>(cell(other, index));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) total[i] = add(total[i], sums[i]);
    }
    finish(index / TILE_COLUMNS, index % TILE_COLUMNS, total);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  if (is_spare_block(p)) return;
  const u32 slice = SLICES > 1 ? u32(thread_index()) / SLICE_THREADS : 0, thread = thread_index() - slice * SLICE_THREADS;
  // Four neighbouring lanes form a square: shared memory serves a warp's 16-byte reads twice as fast if they pair up.
  const int row = (thread / (2 * THREADS_N) * 2 + thread % 2) * HEIGHT, column = thread / 2 % THREADS_N * RUN;
  Run acc[THREAD_ROWS][THREAD_COLUMNS / RUN]{};
  mainloop<SLICES, 2>(p, work_tile_at(p, block_index()), [&](u32 a_tile, u32 b_tile, int k) {
    const auto a = load_runs<A, HEIGHT, THREAD_ROWS, BAND_ROWS>(a_tile + LoaderA::offset(row, slice, 0, k));
    const auto b = load_runs<B, RUN, THREAD_COLUMNS, THREADS_N * RUN>(b_tile + LoaderB::offset(column, slice, 0, k));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int step = 0; step < THREAD_COLUMNS; ++step) {
        const int j = i % 2 ? THREAD_COLUMNS - 1 - step : step;  // serpentine, so that each FMA reuses an operand
        acc[i][j / RUN][j % RUN] += a[i] * b[j];
      }
  });

  const WorkTile work = work_tile_at(p, opaque(block_index()));  // recomputed, to spare registers in the mainloop
#pragma unroll
  for (int band = 0; band < THREAD_ROWS / HEIGHT; ++band) {
    const auto finish = [&](Index down, Index across, const auto& sums) {
      const Point at{work.output_batch, work.origin[ROW] + band * BAND_ROWS + down, work.origin[COLUMN] + across, 0};
      epilogue(Memory<WIDTH>{p, at, at[ROW] < work.row_end && at[COLUMN] < p.columns}, sums);
    };
    const auto each_run = [&](auto visit) {
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS / RUN; ++j)
#pragma unroll
        for (int i = 0; i < HEIGHT; ++i) visit(row + i, column + j * THREADS_N * RUN, copied(acc[band * HEIGHT + i][j]));
    };
    if constexpr (SLICES > 1 || WIDTH < RUN) exchange_band(slice, each_run, finish);
    else each_run(finish);
  }
}
