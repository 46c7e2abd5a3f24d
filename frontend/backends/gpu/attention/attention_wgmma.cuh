// Attention's mainloop and kernel for Hopper, with TMA and wgmma. Each SM runs one persistent, warp-specialized block.
//
//   Producer warpgroup    Each warp keeps the pipeline of one Operand full; the last also that of STAGED_TILES. In a
//                         pass that ADDS_DQ, one loads all the matrices, and two move dQ.
//   Consumer warpgroups   Each runs the PASS's phases on 64 rows. The two drift out of step, so that one's softmax
//                         overlaps the other's MMAs.
//
// Shared memory: the stages of each Operand in turn, staging for the stores, then a full and an empty mbarrier for each
// stage and Operand.
//
// Expects from wgmma.py: the names in attention.cuh, PASS, RESIDENT_STAGES, STAGED_STAGES, PRODUCER_REGISTERS,
// SHARED_BYTES, TAKES_TURNS, each_staged(), and the instructions behind `wgmma` and `wgmma_from_registers`.
#include "attention.cuh"
#include "attention_tma.cuh"
#include "matrix_descriptor.cuh"

constexpr int CONSUMERS = 2;
constexpr bool FEEDS_SCORES = IS_TRANSPOSED || STAGED_BYTES;  // whether the last producer warp has work
static_assert(TILE_ROWS == 64 * CONSUMERS);
static_assert(PERSISTENT && !IS_SPLIT && VALUE_PARTS == 1);

constexpr u32 STAGE_COUNTS[]{RESIDENT_STAGES, STAGES, STAGES, STAGES, STAGED_STAGES, 2, 2, 1};
// The statistics come last, as the other stages must be aligned to the swizzle.
template <Operand WHICH> constexpr u32 START = [] {
  u32 start = 0;
  for (int i = 0; i < OPERANDS; ++i)
    if (i != STATISTICS && (i < WHICH || WHICH == STATISTICS)) start += STAGE_COUNTS[i] * OPERAND_BYTES[i];
  return start;
}();
constexpr u32 STAGING = ceil_div(START<STATISTICS> + STAGES * OPERAND_BYTES[STATISTICS], 128) * 128;
constexpr u32 BARRIERS = STAGING + TILE_ROWS * 128;
constexpr u32 DQ_ORDER = BARRIERS + STAGES * OPERANDS * 16, JOB_NUMBERS = DQ_ORDER + 16;
enum { TURN_BARRIERS = 1, BUFFER_BARRIERS = 3 };  // pairs of named barriers
static_assert(JOB_NUMBERS + 8 <= SHARED_BYTES, "wgmma.py reserves too little shared memory");
static_assert(RESIDENT_STAGES <= STAGES && STAGED_STAGES <= STAGES, "only STAGES stages have mbarriers");

// A pass that ADDS_DQ cannot hide its waits, so a step's three operands share their mbarriers.
constexpr Operand leader_of(Operand which) {
  return ADDS_DQ && (which == STREAMED1 || which == STATISTICS) ? STREAMED0 : which;
}

template <Operand WHICH> struct Pipeline {
  static constexpr u32 COUNT = WHICH == DQ_TILES ? 2 : STAGE_COUNTS[WHICH], BYTES = OPERAND_BYTES[WHICH];
  u32 uses = 0;

  DEVICE u32 stage() const { return START<WHICH> + uses % COUNT * BYTES; }
  DEVICE u32 phase() const { return uses / COUNT % 2; }
  DEVICE u32 full() const { return BARRIERS + (uses % COUNT * OPERANDS + leader_of(WHICH)) * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  // A producer warp waits for its next stage. TMA then completes it; otherwise the warp writes it and calls `commit`.
  DEVICE void acquire(bool is_by_tma) const {
    if (thread_index() % 32 == 0) {
      mbarrier_wait(empty(), phase() ^ 1);
      if (is_by_tma) mbarrier_arrive_expect_tx(full(), BYTES);
    }
    sync_warp();
  }

  DEVICE void commit() const {
    sync_warp();
    if (thread_index() % 32 == 0) mbarrier_arrive(full());
  }
};

DEVICE void publish_job(int round, int number) {
  const Pipeline<JOBS> pipeline{u32(round)};
  pipeline.acquire(false);
  if (thread_index() % 32 == 0) write(shared(JOB_NUMBERS + round % 2u * 4), number);
  pipeline.commit();
}

DEVICE int receive_job(int round) {
  const Pipeline<JOBS> pipeline{u32(round)};
  mbarrier_wait(pipeline.full(), pipeline.phase());
  const int number = shuffle(read<int>(shared(JOB_NUMBERS + round % 2u * 4)), 0);
  sync_warp();
  if (thread_index() % 32 == 0) mbarrier_arrive(pipeline.empty());
  return number;
}

// Copies a tile by cp.async, with zeros for the rows for which `start_of` gives null.
template <class T, int ROWS> DEVICE void copy_tile(u32 to, auto start_of) {
  const int column = thread_index() % 8 * VECTOR;
#pragma unroll 2
  for (int tile_row = thread_index() % 32 / 8; tile_row < ROWS; tile_row += 4) {
    const auto* start = start_of(tile_row);
#pragma unroll
    for (int slab = 0; slab < T::COLUMNS; slab += SLAB)
      copy_async<16>(to + tile_offset<ROWS>(tile_row, column, slab), start + slab + column,
                     start && slab + column < T::COLUMNS);
  }
}

DEVICE void finish_copies() { commit_copies(), await_copies<0>(), fence_proxy_async(); }

template <class T> DEVICE void fetch_resident(const Params& p, const Job& job, u32 to, u32 barrier, bool is_by_tma) {
  if (is_by_tma) load_tile<T, TILE_ROWS>(p, to, barrier, job.batch, job.head, job.row);
  else if constexpr (T::HAS_LENGTHS || !T::BOX_ROWS)
    copy_tile<T, TILE_ROWS>(to, [&](int tile_row) { return resident_row<T>(p, job, tile_row); });
}

// The consumers read O straight from global memory, at the start of a job.
template <class T> DEVICE void prefetch_rows(const Params& p, const Job& job) {
  if constexpr (!same<T, void>)
#pragma unroll 1
    for (int tile_row = thread_index() % 32; tile_row < TILE_ROWS; tile_row += 32)
      if (const auto* start = resident_row<T>(p, job, tile_row))
#pragma unroll
        for (int slab = 0; slab < T::COLUMNS; slab += SLAB) prefetch_to_l2(start + slab);
}

DEVICE void fill_resident(const Params& p, const Job& job, u32 earlier_jobs) {
  const Pipeline<RESIDENT> pipeline{earlier_jobs};
  const bool is_by_tma = suits_tma<Resident0, TILE_ROWS>(job.row, job.rows);
  prefetch_rows<Output>(p, job);
  if (ADDS_DQ && RESIDENT_STAGES == 1 && is_by_tma)
    prefetch_tile<Resident0>(p, job, job.row), prefetch_tile<Resident1>(p, job, job.row);
  pipeline.acquire(is_by_tma);
  fetch_resident<Resident0>(p, job, pipeline.stage(), pipeline.full(), is_by_tma);
  if (HAS_GRADIENT) fetch_resident<Resident1>(p, job, pipeline.stage() + RESIDENT1_OFFSET, pipeline.full(), is_by_tma);
  if (!is_by_tma) finish_copies(), pipeline.commit();
}

template <Operand WHICH, class T> DEVICE void fill(const Params& p, const Job& job, u32 step) {
  const Pipeline<WHICH> pipeline{step};
  const bool is_by_tma = suits_tma<T, TILE_COLUMNS>(job.column, job.columns);
  pipeline.acquire(is_by_tma);
  if constexpr (WHICH == STREAMED1 && HAS_TRANSPOSED_VALUES) {
    auto at = T::coordinates(p, job.batch, job.head, 0);
    const int slab = thread_index() % 32;
    at[0] = job.column + slab * SLAB;
    if (slab * SLAB < TILE_COLUMNS) tma_load(pipeline.stage() + slab * T::BOX_ROWS * 128, T::map(p), pipeline.full(), at);
  } else if (is_by_tma) {
    load_tile<T, TILE_COLUMNS>(p, pipeline.stage(), pipeline.full(), job.batch, job.head + job.serial_head, job.column);
  } else if constexpr (T::HAS_LENGTHS || !T::BOX_ROWS) {
    copy_tile<T, TILE_COLUMNS>(pipeline.stage(), [&](int tile_row) { return streamed_row<T>(p, job, tile_row); });
    finish_copies(), pipeline.commit();
  }
}

// Keeps the pipelines of these operands full. The warp of STREAMED0 claims a job when the one before is nearly done,
// which balances best. Where it takes many claims to find one, that of RESIDENT does, as it runs further ahead.
template <Operand... WHICH> DEVICE void produce(const Params& p) {
  constexpr u32 OWN = (... | (1 << WHICH));
  Job job;
  job.is_scheduler = OWN >> (SKIPS_JOBS ? RESIDENT : STREAMED0) & 1;
  for (u32 jobs = 0, step = 0; job.next(p); ++jobs) {
    if (IS_DYNAMIC) jobs = job.round;  // which saves a register
    if (OWN == 1 << RESIDENT) {
      fill_resident(p, job, jobs);
      continue;
    }
    bool lacks_resident = OWN >> RESIDENT & 1;
    do {
      if (OWN >> STREAMED0 & 1) fill<STREAMED0, Streamed0>(p, job, step);
      if (OWN >> STREAMED1 & 1) fill<STREAMED1, Streamed1>(p, job, step);
      if (lacks_resident) fill_resident(p, job, jobs), lacks_resident = false;
    } while (++step, job.next_step(p));
  }
}

// The statistics of a transposed pass, and the staged tiles.
DEVICE void produce_for_scores(const Params& p) {
  Pipeline<STATISTICS> statistics;
  Pipeline<STAGED_TILES> tiles;
  for (Job job; job.next(p);) do {
    const int lane = opaque(thread_index()) % 32;  // otherwise derived addresses would hold registers
    if (IS_TRANSPOSED) {
#pragma unroll 1
      for (int first = 0; first < TILE_COLUMNS; first += 64) {  // as many as a producer has registers for
        const auto low = column_statistics(p, job, first + lane), high = column_statistics(p, job, first + 32 + lane);
        if (!first) statistics.acquire(false);
        put_statistics(statistics.stage(), first + lane, low);
        put_statistics(statistics.stage(), first + 32 + lane, high);
      }
      statistics.commit(), ++statistics.uses;
    }
    if (has_staged_tiles(job)) {
      tiles.acquire(true);
      each_staged([&]<class T>(T) {
        auto at = T::coordinates(job.point(0, job.row, job.column));
        at[0] += 128 * lane;
        if (lane < T::SLABS)
          tma_load(tiles.stage() + T::STAGED_AT + lane * STAGED_QUERIES * 128, T::map(p), tiles.full(), at);
      });
      ++tiles.uses;
    }
  } while (job.next_step(p));
}

// A tile in shared memory as a wgmma operand: K-major, or with ALONG = COLUMN, N-major.
template <Side ALONG> struct SharedOperand {
  using Type = Element;
  static constexpr Side MAJOR = ALONG;

  template <int ROWS> static DEVICE u64 descriptor(u32 tile, int row, int column) {
    constexpr u64 NEXT_SLAB = ALONG == K ? 16 : ROWS * 128, NEXT_8_ROWS = 1024;
    const u32 start = (column / SLAB * ROWS + row) * 128 + column % SLAB * ELEMENT;
    return matrix_descriptor<128>(tile, start, NEXT_SLAB, NEXT_8_ROWS);
  }
};

struct Mainloop {
  static constexpr bool IS_ASYNCHRONOUS = true;
  const int warp;
  Vec<u32, OPERANDS> uses{};

  DEVICE u32 begin(const Job&) const { return take<RESIDENT>() + warp / 4 * 64 * 128; }

  // Waits for an operand's current stage, or for one so far `ahead`, and returns its offset.
  template <Operand WHICH> DEVICE u32 take(u32 ahead = 0) const {
    const Pipeline<WHICH> pipeline{uses[leader_of(WHICH)] + ahead};
    if (WHICH == leader_of(WHICH)) mbarrier_wait(pipeline.full(), pipeline.phase());
    return pipeline.stage();
  }

  template <Operand WHICH> DEVICE void release(bool is_done = true) {
    if (WHICH != leader_of(WHICH)) return;
    if (WHICH >= STATISTICS || WHICH == leader_of(STATISTICS)) sync_warp();  // every lane reads these, and must be done
    const Pipeline<WHICH> pipeline{uses[WHICH]};
    if (is_done && thread_index() % 32 == 0) mbarrier_arrive(pipeline.empty());
    uses[WHICH] += is_done;
  }

  template <int PENDING, int N> DEVICE void await(float (&acc)[N]) const {
    wgmma_wait<PENDING>();
#pragma unroll
    for (int i = 0; i < N; ++i) fence_operand(acc[i]);
  }

  // Ping-pong: the warpgroups take turns to issue their MMAs.
  DEVICE void await_turn() const {
    if (TAKES_TURNS) named_barrier_wait(TURN_BARRIERS + warp / 4, 256);
  }
  DEVICE void pass_turn() const {
    if (TAKES_TURNS) named_barrier_arrive(TURN_BARRIERS + 1 - warp / 4, 256);
  }

  DEVICE u32 staging() const { return STAGING + warp * 16 * 128; }

  template <class T> DEVICE void start_scores(float (&scores)[SCORES], u32 resident, u32 tile) const {
    using L = SharedOperand<K>;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < PADDED<T>; k += MMA_K)
      wgmma<L, L>(scores, L::descriptor<TILE_ROWS>(resident, 0, k), L::descriptor<TILE_COLUMNS>(tile, 0, k), k);
    wgmma_commit();
  }

  template <class T>
  DEVICE void start_accumulate(float (&acc)[PADDED<T> / 2], const OperandA& probabilities, u32 tile) const {
    using L = SharedOperand<HAS_TRANSPOSED_VALUES ? K : COLUMN>;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < TILE_COLUMNS; k += MMA_K) {
      const u64 b =
          HAS_TRANSPOSED_VALUES ? L::descriptor<PADDED<T>>(tile, 0, k) : L::descriptor<TILE_COLUMNS>(tile, k, 0);
      wgmma_from_registers<L>(acc, probabilities[k / MMA_K], b);
    }
    wgmma_commit();
  }
};

#include PASS

void sum_dq(const Params& p, u32 parity);  // see attention_dq.cuh

KERNEL(128 * (1 + CONSUMERS), 1) {
  const int warp = shuffle(thread_index() / 32, 0);  // the shuffle tells the compiler that this is warp-uniform
  if (const int i = thread_index(); i < 2 * OPERANDS * STAGES) {
    const int which = i / 2 % OPERANDS, readers = 4 * CONSUMERS + (which == JOBS ? 2 + FEEDS_SCORES : 0);
    const int writers = which == DS_TILES ? 4 * CONSUMERS : ADDS_DQ && which == STREAMED0 ? 3 : 1;
    mbarrier_init(BARRIERS + 8 * i, i % 2 ? readers : writers);
  }
  if (thread_index() == 64) prefetch_map<Resident0>(p), prefetch_map<Streamed0>(p), prefetch_map<Streamed1>(p);
  sync_block();
  if (Job job; MAY_PREFETCH && warp == 2 && job.next(p)) {
    prefetch_tile<Resident0>(p, job, job.row), prefetch_tile<Streamed0>(p, job, job.column);
    if (!HAS_TRANSPOSED_VALUES) prefetch_tile<Streamed1>(p, job, job.column);
  }
  await_previous_kernel();

  if (warp < 4) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 3) {
      if (FEEDS_SCORES) produce_for_scores(p);
    } else if constexpr (ADDS_DQ) {
      if (warp == 2) produce<RESIDENT, STREAMED0, STREAMED1>(p);
      else sum_dq(p, warp);
    } else {
      if (warp == RESIDENT) produce<RESIDENT>(p);
      else if (warp == STREAMED0) produce<STREAMED0>(p);
      else produce<STREAMED1>(p);
    }
  } else {
    setmaxnreg_inc<252 - PRODUCER_REGISTERS / 2>();
    Mainloop mainloop{warp - 4};
    if (mainloop.warp / 4 == CONSUMERS - 1) mainloop.pass_turn();
    compute(p, mainloop);
    if (mainloop.warp / 4 == 0) mainloop.await_turn();
  }
}
