// A persistent, warp-specialized GEMM on Hopper: C = epilogue(A B), with one thread block on each SM.
//
//   Set-up     initializes the mbarriers, and prefetches the tensor maps and the first tiles.
//   Producer   the first warpgroup loads K tiles with TMA into a ring of STAGES.
//   Consumers  the other warpgroups run the wgmma mainloop and then the epilogue. They compute each tile cooperatively,
//              or with PING_PONG alternate tiles, so that one's epilogue overlaps the other's mainloop.
//
// Expects what schedule.cuh and block_scales.cuh expect, Params::tiles, and:
//   A, B                    the operands (tma.py): Type, MAJOR, RANK, BOX, map(), and Taps, which is void unless the
//                           tensor map is in im2col mode. B has a map for each of its MATRICES.
//   PRODUCTS, NthProduct    several matrices either lie side by side in every tile, as one product, or are products that
//                           lie end to end along N. Each of those has whole tiles from its FIRST_COLUMN on, and its own
//                           Epilogue (epilogue.cuh), which has columns() of so many PARTS. The first is the widest.
//   WGMMA_INSTRUCTION, WGMMA_ACCUMULATORS, ACCUMULATOR_REGISTER    see hopper_prelude.cuh
//   STAGES, CONSUMERS, PING_PONG, MMA_M, SMEM_BYTES, STAGING_BYTES (for each warp's epilogue)
//   FILLS_IN_ORDER          one warp loads all the stages at first, so that the first stage does not queue behind the others
//   TAPS, TAP_STEP          a K tile spans TAPS horizontal filter taps. They share one tile of A, each starting TAP_STEP
//                           rows further down. The swizzle depends only on the address, so any row can be the first.
//   RESIDENT_B_TILES        if not 0, all of a thread block's tiles have the same B, which is loaded only once
//   CLUSTER                 a cluster's blocks that lie side by side have A in common, and those one below the other B.
//                           Each loads a share of the boxes, and multicasts them. So a stage is empty once the consumers
//                           of all the cluster's blocks have released it.
//   CLUSTER_SPLITS          or else they split one tile's K among them, and each has only that work; see cluster_sum.cuh
//   PROMOTE, WGMMA_COLUMNS  each K tile's accumulators are added to the total on the CUDA cores, so many columns at a time
//   BLOCK_SCALED            they are first multiplied by the K tile's scales
//   SKIPS_TAPS, TAP_PERIOD, Filter    see is_skipped
#include "block_scales.cuh"
#include "cluster_sum.cuh"
#include "hopper_prelude.cuh"
#include "matrix_descriptor.cuh"
#include "tile_queue.cuh"

constexpr int TAP_K = TILE_K / TAPS, ROW_BYTES = TAP_K * sizeof(A::Type), MMA_K = 32 / sizeof(A::Type);
constexpr int HALO = (TAPS - 1) * TAP_STEP, LAYER_ROWS = ceil_div(TILE_ROWS / LAYERS + HALO, A::BOX) * A::BOX;
constexpr int A_ROWS = LAYERS * LAYER_ROWS;  // the layers of a tile lie one after the other
constexpr int A_BYTES = A_ROWS * ROW_BYTES, B_BYTES = TILE_COLUMNS * ROW_BYTES;
constexpr u32 A_PITCH = ceil_div(A_BYTES, 1024) * 1024, B_PITCH = ceil_div(TAPS * B_BYTES, 1024) * 1024;
constexpr int PREFETCHED_A_TILES = 2;  // more would delay the loads behind them
constexpr bool MAY_BE_EMPTY = SKIPS_TAPS || SEGMENTED || CLUSTER_SPLITS > 1;  // a tile may have no K tiles
constexpr bool SKIPS_ROWS = SEGMENTED == ROW;  // blocks of 64 rows beyond a segment's end cost nothing

// The layout of shared memory, which the kernel addresses by offset. Tiles start on 1024 bytes, the swizzle's period.
struct SharedStorage {
  char a[STAGES][A_PITCH], b[RESIDENT_B_TILES ? RESIDENT_B_TILES : STAGES][B_PITCH];
  char staging[4 * CONSUMERS][STAGING_BYTES];
  struct alignas(256) {
    u64 full[STAGES], empty[STAGES];
    u64 order[2];  // in ping-pong, each consumer waits on its own for the other's mainloop to end
    u64 sums;
    TileSlots queue;
  } barriers;
};
constexpr u32 FIRST_B = sizeof(SharedStorage::a), STAGING = FIRST_B + sizeof(SharedStorage::b);
constexpr u32 FULL = STAGING + sizeof(SharedStorage::staging), EMPTY = FULL + 8 * STAGES, ORDER = EMPTY + 8 * STAGES;
constexpr u32 SCALES = sizeof(SharedStorage), INBOX = SCALES + STAGES * SCALES_PITCH;
using Queue = TileQueue<ORDER + 24, 4 * (1 + CONSUMERS)>;
using Sum = ClusterSum<PING_PONG ? 4 : 4 * CONSUMERS, MMA_M * TILE_COLUMNS / 2, ORDER + 16, INBOX>;

static_assert(INBOX + Sum::INBOX_BYTES == SMEM_BYTES, "wgmma_tiles.py lays out shared memory differently");
static_assert(STAGES >= 2 && STAGES <= 32, "a stage is released one K tile late, and one warp initializes the barriers");
static_assert(CONSUMERS == 2 || (CONSUMERS == 3 && !PING_PONG), "the register budgets are for these");
static_assert(TILE_ROWS == 64 * MMA_M * (PING_PONG ? 1 : CONSUMERS) && TILE_COLUMNS == MATRICES / PRODUCTS * COLUMN_STEP);
static_assert(TILE_K % TAPS == 0 && (ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128), "TMA's swizzle widths");
static_assert(TILE_COLUMNS <= 256 && COLUMN_STEP % B::BOX == 0);
static_assert(CLUSTER == 1 || (!RESIDENT_B_TILES && !SKIPS_TAPS));
static_assert(CLUSTER_SPLITS == 1 || (CLUSTER == 1 && !SEGMENTED && !SKIPS_TAPS));
static_assert(LAYERS == 1 || (!SEGMENTED && !BLOCK_SCALED));
static_assert(PROMOTE || (WGMMA_COLUMNS == TILE_COLUMNS && !BLOCK_SCALED));
static_assert(!(SKIPS_ROWS && A::BOX != 64) && !(BLOCK_SCALED && (SEGMENTED || MATRICES > 1)));

using Accumulators = Accumulator[MMA_M][TILE_COLUMNS / 2];
using WgmmaSums = Accumulator[MMA_M][WGMMA_COLUMNS / 2];

// A position in the ring of stages, with the parity of its mbarriers' phase.
struct PipelineState {
  u32 stage = 0, phase = 0;
  DEVICE void next() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  DEVICE void skip(u32 k_tiles) { stage += k_tiles, phase ^= stage / STAGES % 2, stage %= STAGES; }
  DEVICE u32 a() const { return stage * A_PITCH; }
  DEVICE u32 b(u32 k_tile) const { return FIRST_B + (RESIDENT_B_TILES ? k_tile : stage) * B_PITCH; }
  DEVICE u32 scales() const { return SCALES + stage * SCALES_PITCH; }
};

DEVICE void warp_arrive(u32 barrier) {
  if (thread_index() % 32 == 0) mbarrier_arrive(barrier);
}

// Finds the product that a tile belongs to, and counts the tile's columns from that product's first.
template <int N = PRODUCTS - 1> DEVICE WorkTile in_product(WorkTile work) {
  if constexpr (N > 0)
    if (work.origin[COLUMN] < NthProduct<N>::FIRST_COLUMN) return in_product<N - 1>(work);
  work.product = N, work.origin[COLUMN] -= NthProduct<N>::FIRST_COLUMN;
  return work;
}

// Visits the TMA boxes of a tile, with their tensor maps and their coordinates in those.
template <class T, Side OUTER, int SIZE, class Visit>
DEVICE void each_box(const Params& p, const Point& origin, int product, Visit visit) {
  constexpr int PART = OUTER == COLUMN ? COLUMN_STEP : LAYER_ROWS;  // of one matrix, or of one layer
#pragma unroll
  for (int outer = 0; outer < SIZE; outer += T::BOX) {
    const int shift = outer % PART;
    Point at = origin;
    if (OUTER == ROW) at[BATCH] += outer / PART;
    // A box beyond the operand's edge repeats an earlier one, as im2col mode traps on pixels that are out of range.
    if (OUTER == ROW && CLUSTER_ROWS > 1 && at[ROW] >= p.rows) at[ROW] = 0;
    if (shift && at[OUTER] + shift < (OUTER == ROW ? p.rows + HALO : p.columns)) at[OUTER] += shift;
    const auto place = locate<T>(p, at);
    Vec<int, T::RANK> coordinates;
#pragma unroll
    for (int axis = 0; axis < T::RANK; ++axis) coordinates[axis] = place.position[axis];
    visit(outer, at, T::map(p, product + outer / PART), coordinates);
  }
}

// In im2col mode, the offsets of the filter tap.
template <class T> DEVICE Vec<u16, T::RANK - 2> tap_at(const Params& p, const Point& at) {
  const auto offsets = locate<typename T::Taps>(p, at);
  Vec<u16, T::RANK - 2> tap;
#pragma unroll
  for (int axis = 0; axis < T::RANK - 2; ++axis) tap[axis] = offsets.position[axis];
  return tap;
}

// Starts the TMA loads of one operand's tile.
template <class T, Side OUTER, int SIZE>
DEVICE void load_tile(const Params& p, u32 to, u32 barrier, const Point& origin, int product, int wanted = SIZE) {
  // The blocks that have this tile in common, whose ranks lie SPACING apart.
  constexpr int SHARERS = OUTER == ROW ? CLUSTER_COLUMNS : CLUSTER_ROWS, SPACING = OUTER == ROW ? CLUSTER_ROWS : 1;
  static_assert(SHARERS <= 2);
  const u32 rank = u32(block_index()) % CLUSTER, sharer = rank / SPACING % SHARERS;
  const u16 mask = (1 | 1 << SPACING) << (rank - sharer * SPACING);
  each_box<T, OUTER, SIZE>(p, origin, product, [&](int outer, const Point& at, const TensorMap& map, const auto& coordinates) {
    if (outer >= wanted) return;
    if constexpr (SHARERS > 1) {
      if (outer / T::BOX % SHARERS != sharer) return;
      if constexpr (same<typename T::Taps, void>) tma_multicast(to + outer * ROW_BYTES, map, barrier, mask, coordinates);
      else tma_multicast_im2col(to + outer * ROW_BYTES, map, barrier, mask, coordinates, tap_at<T>(p, at));
    } else if constexpr (same<typename T::Taps, void>) {
      tma_load(to + outer * ROW_BYTES, map, barrier, coordinates);
    } else {
      tma_load_im2col(to + outer * ROW_BYTES, map, barrier, coordinates, tap_at<T>(p, at));
    }
  });
}

// Weights and saved activations are not in L2. As L2 is coherent, it may fetch them while the previous kernel runs.
// Each lane takes one of so many tiles, a `step` apart along K. Of the blocks that share those, only the first asks.
template <class T, Side OUTER, int SIZE> DEVICE void prefetch_tiles(const Params& p, int tiles, int step) {
  WorkTile work = in_product(work_tile_at(p, block_index()));
  const int lane = thread_index() % 32;
  work.origin[K] += lane * step;
  if (work.origin[OUTER == ROW ? COLUMN : ROW] || lane >= tiles || lane * step >= work.k_tiles * TILE_K) return;
  each_box<T, OUTER, SIZE>(p, work.origin, OUTER == ROW ? 0 : work.product, [&](int, const Point& at, auto& map, auto& coordinates) {
    if constexpr (same<typename T::Taps, void>) tma_prefetch(map, coordinates);
    else tma_prefetch_im2col(map, coordinates, tap_at<T>(p, at));
  });
}

// Where the batch is the phases of a strided dgrad, each phase skips the taps that lie outside the Filter. Along K,
// the taps repeat every TAP_PERIOD K tiles.
DEVICE bool is_skipped(const Params& p, const Point& at) {
  return SKIPS_TAPS && !Filter::contains(p, locate<Filter>(p, at));
}

DEVICE int unskipped_k_tiles(const Params& p, WorkTile work) {
  int taps = 0;
#pragma unroll
  for (int tap = 0; tap < TAP_PERIOD; ++tap) taps += !is_skipped(p, {work.origin[BATCH], 0, 0, tap * TILE_K});
  return work.k_tiles / TAP_PERIOD * taps;
}

// The rows of a tile that are loaded and multiplied.
DEVICE int rows_of(const WorkTile& work) {
  return SKIPS_ROWS ? ceil_div(int(smaller<Index>(work.row_end - work.origin[ROW], TILE_ROWS)), 64) * 64 : A_ROWS;
}

DEVICE void load_operands(const Params& p, const PipelineState& pipe, const WorkTile& work, int k_tile, bool is_b_resident) {
  const u32 full = FULL + 8 * pipe.stage;
  mbarrier_arrive_expect_tx(full, rows_of(work) * ROW_BYTES + (is_b_resident ? 0 : TAPS * B_BYTES));
  load_tile<A, ROW, A_ROWS>(p, pipe.a(), full, work.origin, 0, rows_of(work));
  Point at = work.origin;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap, at[K] += TAP_K)
    if (!is_b_resident) load_tile<B, COLUMN, TILE_COLUMNS>(p, pipe.b(k_tile) + tap * B_BYTES, full, at, work.product);
}

// Each of the four producer warps fills every fourth stage, as one thread cannot keep up with small tiles. Only their
// first lanes run this, unless there are scales to load.
DEVICE void produce(const Params& p, int warp) {
  PipelineState pipe;
  Queue queue;
  u32 loaded = 0;
  bool has_waited = false;
  for (Index tile = block_index(); tile < tile_count(p); tile = queue.after<false>(p, tile)) {
    WorkTile work = in_product(work_tile_at(p, tile));
    const bool is_b_resident = RESIDENT_B_TILES && tile != block_index();
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile, work.origin[K] += TILE_K) {
      if (is_skipped(p, work.origin)) continue;
      if (warp == (FILLS_IN_ORDER && loaded++ < STAGES ? 0 : pipe.stage % 4)) {
        if (!has_waited) await_previous_kernel(), has_waited = true;
        const int lane = BLOCK_SCALED ? thread_index() % 32 : 0;
        LoadedScales scales;
        if constexpr (BLOCK_SCALED) scales.fetch(p, work.origin, lane);
        mbarrier_wait(EMPTY + 8 * pipe.stage, pipe.phase ^ 1);
        if (lane == 0) load_operands(p, pipe, work, k_tile, is_b_resident);
        if (BLOCK_SCALED) scales.store(pipe.scales(), lane), sync_warp(), warp_arrive(FULL + 8 * pipe.stage);
      }
      pipe.next();
    }
  }
  // The block must outlive the other blocks' arrivals on its mbarriers.
  for (int stage = 0; CLUSTER > 1 && stage < STAGES; ++stage, pipe.next())
    if (pipe.stage % 4 == warp) mbarrier_wait(EMPTY + 8 * pipe.stage, pipe.phase ^ 1);
}

// The wgmma matrix descriptor of one instruction's part of a swizzled tile in shared memory.
template <class T> DEVICE u64 descriptor(u32 tile, int outer, int k) {
  constexpr u64 SWIZZLE = T::MAJOR == K ? ROW_BYTES : T::BOX * sizeof(typename T::Type);
  constexpr u64 LEADING_BYTE_OFFSET = T::MAJOR == K ? 16 : SWIZZLE * TAP_K, STRIDE_BYTE_OFFSET = 8 * SWIZZLE;
  const u32 start = outer * ROW_BYTES + k * (T::MAJOR == K ? sizeof(typename T::Type) : SWIZZLE);
  return matrix_descriptor<SWIZZLE>(tile, start, LEADING_BYTE_OFFSET, STRIDE_BYTE_OFFSET);
}

// Multiplies the first BLOCKS of a warpgroup's MMA_M blocks of 64 rows.
template <int BLOCKS> DEVICE void issue_wgmmas(WgmmaSums& acc, u32 a, u32 b, bool accumulate) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_K; k += MMA_K)
#pragma unroll
    for (int m = 0, tap = k / TAP_K; m < BLOCKS; ++m)
      wgmma<A, B>(acc[m], descriptor<A>(a, m % LAYERS * LAYER_ROWS + m / LAYERS * 64 + tap * TAP_STEP, k % TAP_K),
                  descriptor<B>(b, tap * TILE_COLUMNS, k % TAP_K), accumulate || k);
  wgmma_commit();
}

template <int COLUMNS = TILE_COLUMNS, class Visit> DEVICE void each_accumulator(Visit visit) {
#pragma unroll
  for (int m = 0; m < MMA_M; ++m)
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) visit(m, i);
}

DEVICE void release(u32 stage) {
  if constexpr (CLUSTER == 1) warp_arrive(EMPTY + 8 * stage);
  else if (thread_index() % 32 < CLUSTER) mbarrier_arrive_at(thread_index() % 32, EMPTY + 8 * stage);
}

// Accumulates one or more K tiles. Returns the last stage, whose wgmmas may still be in flight.
template <int BLOCKS> DEVICE u32 mainloop(auto& acc, PipelineState& pipe, int k_tiles, int first_row) {
  u32 previous = 0;
  int k_tile = 0;
#pragma unroll 1
  do {
    mbarrier_wait(FULL + 8 * pipe.stage, pipe.phase);
    const u32 a = pipe.a() + first_row * ROW_BYTES, b = pipe.b(k_tile);
    if constexpr (BLOCKS == 0) {
      if (k_tile) release(previous);
    } else if constexpr (PROMOTE) {  // FP8 wgmma accumulates with too few bits, so each K tile starts from zero
      FragmentScales scale;
#pragma unroll
      for (int column = 0; column < TILE_COLUMNS; column += WGMMA_COLUMNS) {
        WgmmaSums sums;
        issue_wgmmas<BLOCKS>(sums, a, b + column * ROW_BYTES, false);
        if (k_tile && !column) release(previous);
        if (BLOCK_SCALED && !column) scale.read_from(pipe.scales(), first_row);
        wgmma_wait<0>();
        each_accumulator<WGMMA_COLUMNS>([&](int m, int i) {
          fence_operand(sums[m][i]);
          acc[m][column / 2 + i] += BLOCK_SCALED ? sums[m][i] * scale(m, column / 2 + i) : sums[m][i];
        });
      }
    } else {
      issue_wgmmas<BLOCKS>(acc, a, b, k_tile);
      wgmma_wait<1>();
      if (k_tile) release(previous);
    }
    previous = pipe.stage, pipe.next();
  } while (++k_tile < k_tiles);
  return previous;
}

// Computes a warpgroup's part of a tile of so many `rows`. Each count of blocks has its own loop, as ptxas would serialize
// wgmmas that a branch skips.
template <int BLOCKS = MMA_M>
DEVICE void accumulate(Accumulators& acc, PipelineState& pipe, int k_tiles, int warpgroup, int first_row, int rows) {
  if constexpr (SKIPS_ROWS && BLOCKS > 0)
    if (rows <= first_row + 64 * (BLOCKS - 1)) return accumulate<BLOCKS - 1>(acc, pipe, k_tiles, warpgroup, first_row, rows);
  // Left uninitialized, the accumulators of all the products would each hold registers.
  if (PROMOTE || MAY_BE_EMPTY || PRODUCTS > 1 || MUST_INITIALIZE_ACCUMULATORS)
    each_accumulator([&](int m, int i) { acc[m][i] = 0, fence_operand(acc[m][i]); });
  const bool is_empty = MAY_BE_EMPTY && !k_tiles;
  const u32 last = is_empty ? 0 : mainloop<BLOCKS>(acc, pipe, k_tiles, first_row);
  if (PING_PONG) warp_arrive(ORDER + 8 * (warpgroup ^ 1));
  wgmma_wait<0>();
  each_accumulator([&](int m, int i) { fence_operand(acc[m][i]); });
  if (!is_empty) release(last);
}

template <int N = PRODUCTS - 1>
DEVICE void compute_tile(const Params& p, const WorkTile& work, PipelineState& pipe, int k_tiles, int warp, int round) {
  if constexpr (N > 0)
    if (work.product < N) return compute_tile<N - 1>(p, work, pipe, k_tiles, warp, round);
  using Own = NthProduct<N>;
  static_assert(Own::STAGING_BYTES <= STAGING_BYTES);
  const int warpgroup = warp / 4, first_row = PING_PONG ? 0 : warpgroup * MMA_M / LAYERS * 64;
  const Index row = work.origin[ROW] + first_row + warp % 4 * 16;
  const Index column = quotient(work.origin[COLUMN], Own::PARTS * COLUMN_STEP / TILE_COLUMNS);
  typename Own::Epilogue epilogue{p, work.output_batch, row, column, STAGING + warp * STAGING_BYTES, work.row_end,
                                  Own::columns(p)};
  if (round < 2) await_previous_kernel();
  if (Sum::finishes(warp)) epilogue.fetch();

  if (PING_PONG && round) mbarrier_wait(ORDER + 8 * warpgroup, (round - 1) / 2 % 2);
  Accumulators acc;
  accumulate(acc, pipe, k_tiles, warpgroup, first_row, rows_of(work));
  Sum::gather(acc, warp);
  if (Sum::finishes(warp)) epilogue.finish(acc);
}

DEVICE void consume(const Params& p, int warp) {
  PipelineState pipe;
  Queue queue;
  int round = 0;
  for (Index tile = block_index(); tile < tile_count(p); tile = queue.after<true>(p, tile), ++round) {
    const WorkTile work = in_product(work_tile_at(p, tile));
    const int k_tiles = unskipped_k_tiles(p, work);
    if (PING_PONG && round % 2 != warp / 4) pipe.skip(k_tiles);
    else compute_tile(p, work, pipe, k_tiles, warp, round);
  }
}

KERNEL(128 * (1 + CONSUMERS), 1) {
  const int warp = shuffle(thread_index() / 32, 0);  // the shuffle tells the compiler that this is warp-uniform
  if (thread_index() < STAGES) {
    mbarrier_init(FULL + 8 * thread_index(), 1 + BLOCK_SCALED);
    mbarrier_init(EMPTY + 8 * thread_index(), (PING_PONG ? 4 : 4 * CONSUMERS) * CLUSTER);
  }
  if (thread_index() == 32) mbarrier_init(ORDER, 4), mbarrier_init(ORDER + 8, 4);
  if (CLUSTER_SPLITS > 1 && thread_index() == 33) Sum::init();
  if (SEGMENTED && thread_index() / 2 == 48) Queue::init(thread_index() % 2);
  if (thread_index() == 64) {
    prefetch_tensor_map(A::map(p, 0));
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) prefetch_tensor_map(B::map(p, matrix));
  }
  sync_block();
  if constexpr (CLUSTER * CLUSTER_SPLITS > 1) join_cluster();
  if (SEGMENTED) await_previous_kernel();  // for the table of tiles. Otherwise each role waits as late as it can
  if (warp == 2 && !SEGMENTED) prefetch_tiles<A, ROW, A_ROWS>(p, PREFETCHED_A_TILES, TILE_K);
  if (warp == 3 && !SEGMENTED) prefetch_tiles<B, COLUMN, TILE_COLUMNS>(p, STAGES * TAPS, TAP_K);

  if (warp < 4) {
    setmaxnreg_dec<CONSUMERS == 2 ? 40 : 32>();
    if (BLOCK_SCALED || thread_index() % 32 == 0) produce(p, warp);
  } else {
    setmaxnreg_inc<CONSUMERS == 2 ? 232 : 160>();
    consume(p, warp - 4);
  }
}
