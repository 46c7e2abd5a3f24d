// Brings the tiles of attention_mma.cuh into shared memory. A Loader fills a stage with Streamed0 and Streamed1, and
// awaits it. With the macro STREAMS_BY_TMA, TMA fills each stage that no length cuts.
//
// Expects attention.cuh, THREADS, FIRST_STAGE, STAGE_BYTES, SHARED_BYTES and READS_ONCE.
#pragma once

// The elements in one copy, and the threads that copy a row of a slab. A vector of FP8 lands where its first half belongs.
template <class T> constexpr int COPIED = 16 / sizeof(typename T::Type);
template <class T> constexpr int COPIERS = SLAB / COPIED<T>;

// Copies a tile to shared memory with cp.async. Rows for which `start_of` gives null are filled with zeros.
template <class T, int ROWS> DEVICE void fetch_tile(const Params& p, u32 to, auto start_of) {
  constexpr int AT_ONCE = THREADS / COPIERS<T>, ROUNDS = ceil_div(ROWS, AT_ONCE);
  const u32 thread = opaque(thread_index());  // otherwise the addresses would hold registers in the mainloop
  const int tile_row = thread / COPIERS<T>, column = thread % COPIERS<T> * COPIED<T>;
  Vec<const typename T::Type*, ROUNDS> starts;  // found before any copy, as they may come from a page table
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
    starts[i] = ROWS % AT_ONCE == 0 || i * AT_ONCE + tile_row < ROWS ? start_of(i * AT_ONCE + tile_row) : nullptr;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
#pragma unroll
    for (int slab = 0; slab < PADDED<T>; slab += SLAB)
      if ((ROWS % AT_ONCE == 0 || i * AT_ONCE + tile_row < ROWS) &&
          (slab + SLAB <= PADDED<T> || slab + column < PADDED<T>)) {
        const bool is_real = starts[i] && (slab + SLAB <= T::COLUMNS || slab + column < T::COLUMNS);
        copy_async<16>(to + tile_offset<ROWS>(i * AT_ONCE + tile_row, column, slab), starts[i] + slab + column,
                       is_real);
      }
}

template <class T> DEVICE void fetch_streamed(const Params& p, const Job& job, u32 to, int part) {
  fetch_tile<T, TILE_COLUMNS>(p, to, [&](int tile_row) {
    const auto* start = streamed_row<T>(p, job, tile_row);
    return start ? start + part * T::COLUMNS : nullptr;
  });
}

#ifdef STREAMS_BY_TMA
#include "attention_tma.cuh"

// Each stage has an mbarrier, whose phase ends at once if cp.async fills it instead.
struct Loader {
  static constexpr u32 BARRIERS = FIRST_STAGE + STAGES * STAGE_BYTES;
  static_assert(BARRIERS + 8 * STAGES <= SHARED_BYTES && !IS_TRANSPOSED && VALUE_PARTS == 1);
  u32 phases = 0;  // a bit for each stage

  static DEVICE void start(const Params& p) {
    if (thread_index() < STAGES) mbarrier_init(BARRIERS + 8 * thread_index(), 1);
    if (thread_index() == 0) prefetch_map<Streamed0>(p), prefetch_map<Streamed1>(p);
    sync_block();
  }

  template <class T> static DEVICE void prefetch(const Params& p, const Job& job) { prefetch_tile<T>(p, job, job.column); }

  template <class T> DEVICE void fill(const Params& p, const Job& job, u32 to, u32 barrier, bool is_by_tma) const {
    if constexpr (T::HAS_LENGTHS)
      if (!is_by_tma) return fetch_streamed<T>(p, job, to, 0);
    if (thread_index() < 32) load_tile<T, TILE_COLUMNS, READS_ONCE>(p, to, barrier, job.batch, job.head, job.column);
  }

  DEVICE void fill(const Params& p, const Job& job, u32 stage, u32 first, u32 second) const {
    const auto suits = [&]<class T>(T) { return suits_tma<T, TILE_COLUMNS>(job.column, job.columns); };
    const Vec<bool, 2> by_tma{suits(Streamed0{}), suits(Streamed1{})};
    const u32 barrier = BARRIERS + 8 * stage;
    if (thread_index() == 0)
      mbarrier_arrive_expect_tx(barrier, by_tma[0] * OPERAND_BYTES[STREAMED0] + by_tma[1] * OPERAND_BYTES[STREAMED1]);
    sync_warp();
    fill<Streamed0>(p, job, first, barrier, by_tma[0]), fill<Streamed1>(p, job, second, barrier, by_tma[1]);
  }

  DEVICE void await(u32 stage) {
    await_copies<STAGES - 2>();
    mbarrier_wait(BARRIERS + 8 * stage, phases >> stage & 1), phases ^= 1 << stage;
  }
};
#else
struct Loader {
  static DEVICE void start(const Params&) {}

  template <class T> static DEVICE void prefetch(const Params& p, const Job& job) {
    constexpr int IN_LINE = 128 / sizeof(typename T::Type), LINES = ceil_div(T::COLUMNS, IN_LINE);
    for (int i = thread_index(); i < TILE_COLUMNS * LINES; i += THREADS)
      if (const auto* start = streamed_row<T>(p, job, i / LINES)) prefetch_to_l2(start + i % LINES * IN_LINE);
  }

  DEVICE void fill(const Params& p, const Job& job, u32, u32 first, u32 second) const {
    fetch_streamed<Streamed0>(p, job, first, 0), fetch_streamed<Streamed1>(p, job, second, job.part);
  }

  DEVICE void await(u32) const { await_copies<STAGES - 2>(); }
};
#endif

// Widens the FP8 that this thread has fetched, or rounds it to TF32. Converting fragments would repeat that in every warp.
template <class T, int ROWS> DEVICE void convert_tile(u32 tile) {
  using Type = typename T::Type;
  if constexpr (IS_TF32 || sizeof(Type) == 1) {
    constexpr int AT_ONCE = THREADS / COPIERS<T>, SLABS = ceil_div(PADDED<T>, SLAB);
    constexpr int VECTORS = ceil_div(ROWS, AT_ONCE) * SLABS, BATCH = IS_TF32 ? 1 : 8;  // whose reads overlap
    const u32 thread = opaque(thread_index()), column = thread % COPIERS<T> * COPIED<T>;
    const auto row_of = [&](int vector) { return vector / SLABS * AT_ONCE + thread / COPIERS<T>; };
    const auto exists = [&](int vector) { return vector < VECTORS && (ROWS % AT_ONCE == 0 || row_of(vector) < ROWS); };
    const auto place = [&](int vector, int half) {
      return shared(tile + tile_offset<ROWS>(row_of(vector), column, vector % SLABS * SLAB + half * VECTOR));
    };
#pragma unroll
    for (int first = 0; first < VECTORS; first += BATCH) {
      Vec<Vec<u32, 4>, BATCH> words;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (exists(first + i)) words[i] = read<Vec<u32, 4>>(place(first + i, 0));
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!exists(first + i)) continue;
        if constexpr (IS_TF32) {
          write(place(first + i, 0), rounded(words[i]));
        } else {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto pair = [&](int j) { return widened<Type>(words[i][2 * half + j / 2], j % 2); };
            write(place(first + i, half), Vec<u32, 4>{pair(0), pair(1), pair(2), pair(3)});
          }
        }
      }
    }
  }
}
