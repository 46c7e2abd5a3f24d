// The work on a step's scores: score_mod, bias, masks and dropout. Each is a loop of its own over a thread's scores,
// under a branch that is uniform in the warp, so a step pays only for what it has.
//
// Expects from scores.py:
//   score(), score_scale()        a score is their product. The scale is a constant, unless it HAS_SCORE_FACTOR
//   IS_MODERATE                   whether score() is the product itself, or a tanh
//   HAS_BIAS, bias()              what is added to it
//   HAS_MASK, is_visible()        the mask; with HAS_BITS, bits_at() finds it in the summary
//   HAS_DROPOUT, dropout_seed(), dropout_offset(), and the names in dropout.cuh
//   keep(), keep_scale()          a weight is multiplied by both
//   STAGED_BYTES, ALWAYS_STAGED   the tiles of a step that TMA loads, and whether steps without a bias need them
#pragma once

#include "dropout.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// A moderate score needs one FMA before the exponential. Others may be so large that the row's maximum must be
// subtracted before they are scaled to base 2.
DEVICE bool is_moderate(const Job& job) { return IS_MODERATE && !job.has_bias(); }
constexpr float STATS_UNIT = IS_MODERATE && !HAS_BIAS ? LOG2_E : 1;

DEVICE bool has_staged_tiles(const Job& job) { return STAGED_BYTES && (ALWAYS_STAGED || job.has_bias()); }

// A staged tile has a row for each query, in slabs of 128 bytes with the 128-byte swizzle.
constexpr int STAGED_QUERIES = IS_TRANSPOSED ? TILE_COLUMNS : TILE_ROWS;

// Where score i finds its operands. A row past the tensors' end reads their last row, and a column zeros.
template <bool USES_TILES> struct ScoreSite : Memory<1> {
  u32 tiles;
  int i, tile_row;

  template <class T> DEVICE Vec<typename T::Type, 1> get() const {
    using Type = typename T::Type;
    if constexpr (!USES_TILES || T::STAGED_AT < 0) {
      return load<T, 1>(p, at, is_wanted);
    } else if constexpr (IS_TRANSPOSED) {
      const u32 query = first_column() + i % 2, byte = tile_row * sizeof(Type);
      const u32 offset = (byte / 128 * STAGED_QUERIES + query) * 128 + (byte % 128 ^ query * 16);
      return {read<Type>(shared(tiles + offset + (T::STAGED_AT + i / 4 * 8 * 128)))};
    } else {
      const u32 byte = i / 4 * 8 * sizeof(Type);
      const u32 offset = tile_row * 128 + (first_column() * sizeof(Type) ^ tile_row % 8u * 16) ^ byte % 128;
      return {read<Vec<Type, 2>>(shared(tiles + offset + (T::STAGED_AT + byte / 128 * STAGED_QUERIES * 128)))[i % 2]};
    }
  }
};

DEVICE int last_row(const Params& p) { return (IS_TRANSPOSED ? p.keys : p.queries) - 1; }
DEVICE int last_column(const Params& p) { return (IS_TRANSPOSED ? p.queries : p.keys) - 1; }

// Calls visit(i, site) for each of a thread's scores. `tiles` is where the step's staged tiles lie.
template <bool USES_TILES = false> DEVICE void each_score(const Params& p, const Job& job, auto visit, u32 tiles = 0) {
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    const int tile_row = tile_row_of(job.warp, half_of(i)), column = job.column + first_column() + column_of(i);
    const Point at = job.point(tile_row, smaller(job.position(tile_row), last_row(p)), column);
    visit(i, ScoreSite<USES_TILES>{{p, at, u32(column) <= u32(last_column(p))}, tiles, i, tile_row});
  }
}

// Turns products into scores. In a step without a bias, they still lack the job's `score_unit`.
DEVICE void modify(const Params& p, const Job& job, float (&scores)[SCORES], u32 tiles) {
  each_score<true>(p, job, [&](int i, const auto& site) { scores[i] = score(site, scores[i]); }, tiles);
  if (!job.defers_scale())
#pragma unroll
    for (float& score : scores) score *= job.scale;
  const float unit = job.score_unit(p);
  if (job.has_bias())
    each_score<true>(p, job, [&](int i, const auto& site) { scores[i] = scores[i] * unit + bias(site); }, tiles);
}

// A mask with a bit for each of a thread's scores in one row, set for those before the given column of the step.
DEVICE u64 scores_before(int column) {
  const int count = smaller(maximum(column - first_column(), 0), TILE_COLUMNS);
  return (1ull << count / 8 * 2 + smaller(count % 8, 2)) - 1;
}

// What hides the scores of a step. It is made before the wait for the MMA, which then covers the loads of its bits.
struct Mask {
  static constexpr int WORDS = ceil_div(TILE_COLUMNS, BLOCK);
  static_assert(!HAS_BITS || TILE_COLUMNS % BLOCK == 0 || BLOCK % TILE_COLUMNS == 0);
  Vec<Vec<u32, WORDS>, 2> words;

  DEVICE Mask(const Params& p, const Job& job) {
    if (HAS_BITS && job.has_mask()) load(p, job);
  }

  DEVICE void load(const Params& p, const Job& job) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = smaller(job.position(tile_row_of(job.warp, half)), last_row(p));
#pragma unroll
      for (int j = 0; j < WORDS; ++j)
        words[half][j] = bits_at(p, job.point(0, row, smaller(job.column + j * BLOCK, last_column(p))))[u32(row) % BLOCK];
    }
  }

  DEVICE void apply(const Params& p, const Job& job, float (&scores)[SCORES], float hidden) const {
    if (HAS_BITS && job.has_mask()) {
      const int shift = first_column() + (TILE_COLUMNS < BLOCK ? u32(job.column) % BLOCK : 0);
#pragma unroll
      for (int i = 0; i < SCORES; ++i)
        if (!(words[half_of(i)][column_of(i) / BLOCK] >> shift & 1u << column_of(i) % BLOCK)) scores[i] = hidden;
    } else if (job.has_mask()) {
      each_score(p, job, [&](int i, const auto& site) { scores[i] = is_visible(site) ? scores[i] : hidden; });
    }
    if (job.is_cut()) {
      Vec<Vec<u32, 2>, 2> seen;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = job.position(tile_row_of(job.warp, half));
        const u64 bits = scores_before(smaller(row + job.high + 1, job.columns) - job.column) &
                         ~scores_before(maximum(0, row + job.low) - job.column);
        seen[half] = reinterpret<Vec<u32, 2>>(row < job.rows ? bits : 0);
      }
#pragma unroll
      for (int i = 0; i < SCORES; ++i)
        if (!(seen[half_of(i)][i / 64] & 1u << i % 64 / 4 * 2 + i % 2)) scores[i] = hidden;
    }
  }
};

// A bit for each of a thread's weights that dropout keeps. It too is made before the wait for the MMA.
//
// A block of Philox serves two lanes, 4 apart, in 16 columns. Each of them draws for every other 16, and they trade.
struct Dropout {
  static_assert(!HAS_DROPOUT || PACKED_HEADS == 1);
  // In the word of `draw`, from a position in a group of rows to the next; likewise for columns.
  static constexpr int ROW_STEP = IS_TRANSPOSED ? 8 : 1, COLUMN_STEP = IS_TRANSPOSED ? 1 : 8;
  static constexpr u32 EVEN_ROWS = IS_TRANSPOSED ? 0x00FF00FF : 0x55555555;
  Vec<u32, ceil_div(TILE_COLUMNS, 64)> words;

  DEVICE Dropout(const Params& p, const Job& job) {
    if (HAS_DROPOUT) draw_all(p, job);
  }

  DEVICE void draw_all(const Params& p, const Job& job) {
    const u32 lane = u32(thread_index()) % 32, is_odd = lane / 4 % 2;
    const Memory<1> site{p, job.point(0, job.row + tile_row_of(job.warp, 0), job.column + first_column() + 16 * is_odd)};
    const u64 seed = dropout_seed(site), offset = dropout_offset(site), first = counter_of(p, site.at);
    const u64 every_32 = IS_TRANSPOSED ? 8 * u64(p.key_groups) : 8;
#pragma unroll
    for (int j = 0; 64 * j < TILE_COLUMNS; ++j) {
      u32 own = draw(0, seed, offset, first + 2 * j * every_32);
      own = 64 * j + 32 < TILE_COLUMNS ? draw(own, seed, offset, first + (2 * j + 1) * every_32) : own >> 4;
      const u32 other = shuffle(own, lane ^ 4);
      // The bits of this lane's rows: those of the first 16 columns at even positions, and of the next at odd ones.
      words[j] = opaque(is_odd ? other >> ROW_STEP & EVEN_ROWS | own & ~EVEN_ROWS
                               : own & EVEN_ROWS | other << ROW_STEP & ~EVEN_ROWS);
    }
  }

  DEVICE bool keeps(int i) const {
    const int row = 2 * half_of(i) + i / 8 % 2, column = i % 2 + i / 4 % 2 * 2;
    return !HAS_DROPOUT || words[i / 32] & 1u << row * ROW_STEP + column * COLUMN_STEP + i / 16 % 2 * 4;
  }

  // The result still lacks keep_scale().
  DEVICE void apply(const Params& p, const Job& job, float (&weights)[SCORES]) const {
    each_score(p, job, [&](int i, const auto& site) { weights[i] = keeps(i) ? weights[i] * keep(site) : 0; });
  }
};
