// The tile layout and the stores that all fused attention kernels share.
//
// A job is TILE_ROWS rows of the score matrix, through whose columns a block steps TILE_COLUMNS at a time. The rows are
// queries, or keys if the pass IS_TRANSPOSED. Each warp has 16 rows, in the MMA accumulator layout.
//
// A kernel is this file, the schedule (attention_jobs.cuh), the work on the scores (attention_scores.cuh), a mainloop
// (attention_mma.cuh or attention_wgmma.cuh), and a PASS (attention_forward.cuh or attention_backward.cuh), which holds
// the phases.
//
// Expects from kernel.py, besides the constants above:
//   Resident0, Resident1   the operands indexed by row, which stay in shared memory for a whole job
//   Streamed0, Streamed1   the operands indexed by column, which pass through STAGES stages
//   Stats, Delta           each query's log-sum-exp and rowsum(dO * O); an unused struct is void
//   Output, OutputGradient O and dO, in the pass that computes the deltas
//   HAS_GRADIENT           whether the pass computes dS, and so has Resident1
//   ADDS_DQ, DQ_COLUMNS    whether a transposed pass computes dQ too; see attention_dq.cuh
//   IS_3XTF32              whether FLOAT is multiplied as three products in TF32
//   Element                what the tensor cores multiply, and shared memory holds
//   Weight, Gradient       the types to which P and dS are rounded: Element, or FP8
#pragma once

#include "codes.cuh"

static_assert(TILE_ROWS % 16 == 0 && TILE_COLUMNS % 16 == 0, "a tile is made of whole MMA fragments");
static_assert(TILE_COLUMNS < 256, "`scores_before` has 64 bits for a row");
static_assert(STAGES >= 2);
static_assert(Streamed0::COLUMNS % 8 == 0 && Streamed1::COLUMNS % 8 == 0, "rows are copied as 16-byte vectors");
static_assert(Resident0::COLUMNS == Streamed0::COLUMNS && (!HAS_GRADIENT || Resident1::COLUMNS == Streamed1::COLUMNS));

constexpr int SCORES = TILE_COLUMNS / 2;  // per thread and step
constexpr int ELEMENT = sizeof(Element), VECTOR = 16 / ELEMENT, SLAB = 128 / ELEMENT, MMA_K = 32 / ELEMENT;
constexpr bool IS_TF32 = ELEMENT == 4 && !IS_3XTF32;
// Whether Streamed1 has a line for each of its columns; see attention_transpose.cuh.
constexpr bool HAS_TRANSPOSED_VALUES = PERSISTENT && ELEMENT != 2;
using OperandA = Vec<Vec<u32, 4>, TILE_COLUMNS / MMA_K>;

// A tile in shared memory is a series of slabs of 128 bytes, each with the 128-byte swizzle.
template <class T> constexpr int PADDED = ceil_div(T::COLUMNS, 16) * 16;
template <class T> constexpr u32 tile_bytes(int rows) { return ceil_div(T::COLUMNS, SLAB) * rows * 128; }
// The byte offset of an element. Its column is `column + constant`, which must have no bit in common.
template <int ROWS, int SIZE = ELEMENT> DEVICE u32 tile_offset(u32 row, u32 column, u32 constant = 0) {
  return (row * 128 + (column * SIZE ^ row % 8 * 16) ^ constant * SIZE % 128) + constant * SIZE / 128 * ROWS * 128;
}

// Shared memory holds the resident operands, the two streamed ones, a transposed pass's column statistics, the
// tiles of the tensors that modify the scores, the numbers of the jobs that a dynamic schedule hands out, and the
// tiles of dS and dQ in a pass that ADDS_DQ.
enum Operand { RESIDENT, STREAMED0, STREAMED1, STATISTICS, STAGED_TILES, JOBS, DS_TILES, DQ_TILES, OPERANDS };
constexpr u32 RESIDENT1_OFFSET = tile_bytes<Streamed0>(TILE_ROWS);  // from Resident0
constexpr u32 OPERAND_BYTES[]{RESIDENT1_OFFSET + HAS_GRADIENT * tile_bytes<Streamed1>(TILE_ROWS),
                              tile_bytes<Streamed0>(TILE_COLUMNS),
                              HAS_TRANSPOSED_VALUES ? ceil_div(TILE_COLUMNS, SLAB) * PADDED<Streamed1> * 128
                                                    : tile_bytes<Streamed1>(TILE_COLUMNS),
                              IS_TRANSPOSED * TILE_COLUMNS * 8, STAGED_BYTES, 0,
                              ADDS_DQ * TILE_ROWS * TILE_COLUMNS * ELEMENT, TILE_ROWS * DQ_COLUMNS * 4};

// The MMA accumulator layout: a thread's scores lie in two rows of the tile (its halves), in pairs of columns.
DEVICE int half_of(int score) { return score / 2 % 2; }
DEVICE int column_of(int score) { return score / 4 * 8 + score % 2; }
DEVICE int first_column() { return u32(thread_index()) % 4 * 2; }
DEVICE int tile_row_of(int warp, int half) { return warp * 16 + u32(thread_index()) % 32 / 4 + 8 * half; }

#include "attention_jobs.cuh"
#include "attention_scores.cuh"

// The address of a row of a tile, or null past the sequence's length, where anything may lie.
template <class T> DEVICE const T::Type* resident_row(const Params& p, const Job& job, int tile_row) {
  const int row = job.position(tile_row);
  return row < job.rows ? T::row(p, job.batch, job.head_of(tile_row), row) : nullptr;
}
template <class T> DEVICE const T::Type* streamed_row(const Params& p, const Job& job, int tile_row) {
  const int row = job.column + tile_row;
  return u32(row) < u32(job.columns) ? T::row(p, job.batch, job.head + job.serial_head, row) : nullptr;
}

template <int N> DEVICE void clear(float (&acc)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) acc[i] = 0;
}

// Rounds 16 columns of accumulators to the A fragment of an MMA.
template <class Type> DEVICE Vec<u32, 4> packed(const float* acc, const Vec<float, 2>& factors = {1, 1}) {
  Vec<u32, 4> words;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = narrow_pair(acc[2 * i] * factors[i % 2], acc[2 * i + 1] * factors[i % 2], Type{});
  return words;
}

DEVICE Vec<u32, 4> rounded(Vec<u32, 4> words) {
#pragma unroll
  for (u32& word : words.items) word = round_to_tf32(word);
  return words;
}

// Two of a word's four FP8 numbers, as 16-bit Elements.
template <class Format> DEVICE u32 widened(u32 word, int which) {
  const Pair<f16> pair = Decoder<Format, f16>(0).pair(word, which);
  return same<Element, f16> ? pair.bits : narrow_pair(pair[0], pair[1], bf16{});
}

// Rounds a step's scores to Type, as the A fragments of its MMAs. To save shuffles, a thread's K indices stand for its
// own columns: c and c + 4 for 2c and 2c + 1 in TF32, and 4c to 4c + 3 for those and 2c + 8 and 2c + 9 in FP8.
template <class Type> DEVICE OperandA as_operand(const float (&scores)[SCORES], float factor = 1) {
  OperandA probabilities;
#pragma unroll
  for (int i = 0; i < TILE_COLUMNS / MMA_K; ++i) {
    const float* own = &scores[i * MMA_K / 2];
    if constexpr (sizeof(Type) == 1) {
      const auto pair = [&](int j) -> u32 { return narrow_pair(own[2 * j] * factor, own[2 * j + 1] * factor, Type{}); };
#pragma unroll
      for (int j = 0; j < 4; ++j)
        probabilities[i][j] = ELEMENT == 2 ? widened<Type>(pair(j), 0) : pair(j + j / 2 * 2) | pair(j + j / 2 * 2 + 2) << 16;
    } else if constexpr (sizeof(Type) == 2) {
      probabilities[i] = packed<Type>(own);
    } else {
      probabilities[i] = reinterpret<Vec<u32, 4>>(Vec<float, 4>{own[0], own[2], own[1], own[3]});
    }
    if (IS_TF32) probabilities[i] = rounded(probabilities[i]);
  }
  return probabilities;
}

// A result that nothing needs is void, and is not stored.
template <class T>
  requires same<T, void>
DEVICE void put_rows(const Params&, const TileCoord&, int, const auto&, const Vec<float, 2>&, u32) {}

// Stores a warp's rows of a result. Where T allows whole vectors, they pass through 2 KiB of shared memory.
// With a WIDTH, each of two parts has so many of T's columns, or as many as are left.
template <class T, int WIDTH = 0>
  requires(!same<T, void>)
DEVICE void put_rows(const Params& p, const TileCoord& coord, int warp, const auto& acc, const Vec<float, 2>& factors,
                     u32 staging) {
  const u32 lane = opaque(thread_index()) % 32;  // otherwise derived values would hold registers in the mainloop
  constexpr int COLUMNS = WIDTH ? WIDTH : T::COLUMNS;
  const int columns = WIDTH && T::COLUMNS < 2 * WIDTH ? smaller(WIDTH, T::COLUMNS - coord.part * WIDTH) : COLUMNS;
  const int batch = coord.result_batch(p), rows = T::rows(p, batch);
  const auto start_of = [&](int tile_row) {
    return T::row(p, batch, coord.head_of(tile_row), coord.position(tile_row)) + coord.part * COLUMNS * T::step(p);
  };
  const auto exists = [&](int tile_row) { return u32(coord.position(tile_row)) < u32(rows); };
  if constexpr (T::HAS_VECTORS) {
    using Type = typename T::Type;
    constexpr int SIZE = sizeof(Type), IN_SLAB = 128 / SIZE;
#pragma unroll
    for (int slab = 0; slab < COLUMNS; slab += IN_SLAB) {
#pragma unroll
      for (int column = slab; column < smaller(slab + IN_SLAB, COLUMNS); column += 16)
        if constexpr (SIZE == 2) {
          store_matrices(staging + tile_offset<16, 2>(lane % 16, lane / 16 * 8, column % 64),
                         packed<Type>(&acc[column / 2], factors));
        } else {
#pragma unroll
          for (int i = column / 2; i < column / 2 + 8; i += 2)
            write(shared(staging + half_of(i) * 8 * 128 + tile_offset<16, 1>(lane / 4, lane % 4 * 2, column_of(i) % 128)),
                  narrow_pair(acc[i] * factors[half_of(i)], acc[i + 1] * factors[half_of(i)], Type{}));
        }
      sync_warp();
      Vec<Bits<16>, 4> vectors;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        vectors[i] = read<Bits<16>>(shared(staging + tile_offset<16, 2>(4 * i + lane / 8, lane % 8 * 8)));
      sync_warp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int tile_row = warp * 16 + 4 * i + lane / 8, column = slab + lane % 8 * (16 / SIZE);
        if (auto* to = start_of(tile_row) + column; exists(tile_row) && column < columns) write(to, vectors[i]);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < ceil_div(COLUMNS, 8) * 4; ++i) {
      const int tile_row = tile_row_of(warp, half_of(i)), column = first_column() + column_of(i);
      if (exists(tile_row) && (T::COLUMNS % 8 ? column : column_of(i)) < columns)
        start_of(tile_row)[column * T::step(p)] = cast<typename T::Type>(acc[i] * factors[half_of(i)]);
    }
  }
}

// Calls merge on a value of each of a row's four threads.
DEVICE float across_row(float x, auto merge) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2)
    x = merge(x, reinterpret<float>(shuffle(reinterpret<u32>(x), thread_index() % 32 ^ bit)));
  return x;
}

// Stores a number for each of a thread's two rows. Two of a row's threads do that, one for each half.
template <class T> DEVICE void put_for_rows(const Params& p, const TileCoord& coord, int warp, auto number_of_half) {
  if constexpr (!same<T, void>) {
    const int half = thread_index() % 2, tile_row = tile_row_of(warp, half), batch = coord.result_batch(p);
    const float number = number_of_half(half);
    if (first_column() < 4 && !coord.part && u32(coord.position(tile_row)) < u32(T::rows(p, batch)))
      *T::row(p, batch, coord.head_of(tile_row), coord.position(tile_row)) = cast<typename T::Type>(number);
  }
}

// The greatest magnitudes in a thread's two rows, which go to Amax if that is wanted.
struct RowAmax {
  Vec<float, 2> own{};

  template <int N> DEVICE void include(const float (&numbers)[N]) {
#pragma unroll
    for (int i = 0; i < N && !same<Amax, void>; ++i) own[half_of(i)] = maximum(own[half_of(i)], fabs(numbers[i]));
  }

  DEVICE void put(const Params& p, const TileCoord& coord, int warp, const Vec<float, 2>& factors) const {
    const auto whole = [&](int half) {
      return across_row(fabs(own[half] * factors[half]), [](float a, float b) { return maximum(a, b); });
    };
    put_for_rows<Amax>(p, coord, warp, [&](int half) {
      const Vec<float, 2> both{whole(0), whole(1)};
      return half ? both[1] : both[0];
    });
  }
};

// What the backward pass needs of a query: its log-sum-exp times STATS_UNIT, and its delta unless it computes that.
template <class Stats, class Delta>
DEVICE Vec<float, 2> statistics_of(const Params& p, int batch, int head, int query, bool is_real) {
  if constexpr (same<Delta, void>) {
    return {};
  } else {  // No branch, so that the loads for several queries overlap.
    const auto saved = read_if<typename Stats::Type, 1>(Stats::row(p, batch, head, query), is_real);
    const float statistic = cast<float>(saved[0]) * STATS_UNIT;
    return {statistic == -infinity() ? infinity() : statistic,
            read_if<float, 1>(Delta::row(p, batch, head, query), is_real && same<Output, void>)[0]};
  }
}

// A stage has all the log-sum-exps, and then all the deltas. In each 16 columns, a thread's four lie together.
DEVICE void put_statistics(u32 stage, u32 column, const Vec<float, 2>& found) {
  const u32 own = stage + 4 * (column & ~14 | column << 1 & 12 | column >> 2 & 2);
  if (column < TILE_COLUMNS) write(shared(own), found[0]), write(shared(own + 4 * TILE_COLUMNS), found[1]);
}

DEVICE Vec<float, 2> column_statistics(const Params& p, const Job& job, int column) {
  const int query = job.column + column;
  return statistics_of<Stats, Delta>(p, job.batch, job.head + job.serial_head, query, u32(query) < u32(job.columns));
}
