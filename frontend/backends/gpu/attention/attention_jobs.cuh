// Which jobs a block takes, and which steps of each. Every warp works that out for itself, with all of its lanes.
//
// The steps go backwards over the columns that the band and the lengths leave, so only the first and the last few are
// cut by those. With a summary of the mask (attention_summary.cuh), steps in which nothing is visible are left out.
//
// Expects from jobs.py:
//   PACKED_HEADS                query heads that share their keys and are interleaved down the rows
//   SERIAL_HEADS                query heads that a transposed job goes through in turn
//   SUMS_SCORES                 whether a job is one step, repeated for every p.batches-th of the p.sequences
//   IS_BATCH_INNER              whether neighbouring jobs share a head rather than a sequence
//   IS_SPLIT, VALUE_PARTS       whether jobs share out the keys; among how many the columns of V are shared out
//   IS_BOTTOM_RIGHT             how the band is aligned
//   PERSISTENT, STEP_ALIGNMENT  whether a block takes many jobs; what a step's first column is a multiple of
//   IS_DYNAMIC, job_counter()   whether blocks claim their jobs from a counter, which starts at 0
//   MAY_PREFETCH                whether a job and its tiles are found without reading memory, and so before the
//                               previous kernel has ended. L2 is coherent, so a prefetch is safe even if that writes.
//   HAS_SUMMARY, flags_at()     the flags of a block of the mask; SUMMARY_HAS_BIAS if they tell of the bias too
//   count_queries(), count_keys(), p.low, p.high                          the lengths and the band
//   SKIPS_JOBS, count_stored()                                            the rows that ragged results have room for
//   HAS_PLAIN_STEPS             see attention_forward.cuh
//   ADDS_DQ                     whether jobs wait for each other. Then p.tiles is one sweep's share of the tiles.
//   p.jobs, p.batches, p.heads, p.tiles, p.splits, p.section, p.sections  the schedule
#pragma once

#include "attention_flags.cuh"

static_assert(STEP_ALIGNMENT % 16 == 0 && (!HAS_SUMMARY || STEP_ALIGNMENT == TILE_COLUMNS));

// As `take` in access.cuh, for an index that is known to fit 32 bits.
DEVICE int take_narrow(int& i, const Extent& extent) {
  const int whole = i;
  i = (multiply_high(i, extent.multiplier) + u32(i)) >> extent.shift;
  return whole - i * int(extent.value);
}

// The position of a job's tile, which says where its results go.
struct TileCoord {
  int batch, head, row, split, part;

  // The sequence position and head of a row of the tile, down which PACKED_HEADS heads are interleaved.
  DEVICE int position(int tile_row) const {
    return PACKED_HEADS > 1 ? u32(row + tile_row) / PACKED_HEADS : row + tile_row;
  }
  DEVICE int head_of(int tile_row) const { return head + u32(row + tile_row) % PACKED_HEADS; }
  DEVICE int result_batch(const Params& p) const { return batch + split * p.batches; }
};

// In a dynamic schedule one warp claims the block's jobs, and the mainloop passes their numbers to the others.
void publish_job(int round, int number);
int receive_job(int round);

struct Job : TileCoord {
  int warp, round = -1;
  bool is_scheduler = false;
  int rows, columns, low, high;  // a row below `rows` sees the columns below `columns`, from row + low to row + high
  int begin, last, column;       // the first columns of the job's lowest and highest steps, and of the current one
  int serial_head;               // the current one of the SERIAL_HEADS
  int uncut_begin;               // the band and the lengths hide nothing from the MMAs' rows in steps that start here,
  u32 uncut_span;                // or less than this many columns later

  // With a summary, each lane looks at one of 32 steps. Bit i stands for the step i before the one at `window`.
  int window;
  u32 pending, partial, biased;
  u32 flags;  // of the current step

  float scale;  // of the scores, if it HAS_SCORE_FACTOR

  DEVICE Job(int warp = 0) : warp(warp) {}

  // Moves to the block's next job, if it has one.
  DEVICE bool next(const Params& p) {
    if (!next_tile(p)) return false;
    if (HAS_SCORE_FACTOR) scale = score_scale(p);

    const int queries = count_queries(p, batch), keys = count_keys(p, batch);
    const int shift = IS_BOTTOM_RIGHT ? keys - queries : 0;
    rows = IS_TRANSPOSED ? keys : queries, columns = IS_TRANSPOSED ? queries : keys;
    low = IS_TRANSPOSED ? -shift - p.high : shift + p.low, high = IS_TRANSPOSED ? -shift - p.low : shift + p.high;

    begin = u32(maximum(0, position(0) + low)) / STEP_ALIGNMENT * STEP_ALIGNMENT;
    const int end = smaller(columns, smaller(rows, position(TILE_ROWS - 1) + 1) + high);
    int steps = end > begin && position(0) < rows ? u32(end - begin - 1) / TILE_COLUMNS + 1 : 0;
    if (SUMS_SCORES) {
      const int own = split * TILE_COLUMNS;
      steps = steps && own < end && own + TILE_COLUMNS > begin, begin = own;
    } else if (IS_SPLIT) {
      const int share = ceil_div(steps, p.splits.value);
      begin += split * share * TILE_COLUMNS, steps = smaller(share, steps - split * share);
    }
    if (steps <= 0) begin = 0, steps = 0;  // one step before column 0, wholly hidden
    last = begin + (steps - 1) * TILE_COLUMNS, serial_head = 0;
    first_step(p);

    constexpr int WARPS = HAS_PLAIN_STEPS ? 4 : 1;  // A warpgroup's warps must agree on which loop issues their MMAs.
    const int top = position(warp / WARPS * WARPS * 16), bottom = position((warp / WARPS + 1) * WARPS * 16 - 1);
    uncut_begin = maximum(0, bottom + low);
    const int uncut_end = smaller(columns, top + high + 1) + 1 - TILE_COLUMNS;
    uncut_span = bottom < rows && uncut_end > uncut_begin ? uncut_end - uncut_begin : 0;
    return true;
  }

  DEVICE bool next_step(const Params& p) {
    if (is_last_step()) return false;
    if (SERIAL_HEADS > 1 && ADDS_DQ) {  // Heads are innermost, so that all jobs reach a column equally soon.
      if (++serial_head < SERIAL_HEADS) return true;
      serial_head = 0;
    }
    if (SERIAL_HEADS > 1 && !ADDS_DQ && ends_head()) ++serial_head, first_step(p);
    else if (HAS_SUMMARY) take_pending(p);
    else column -= TILE_COLUMNS;
    return true;
  }

  // Counts the next steps in which nothing hides or biases a score, and moves on to the last of them.
  DEVICE int skip_plain_steps(const Params& p) {
    if (!defers_scale()) return 0;
    if (HAS_SUMMARY) {
      const u32 cut = ballot(is_cut_at(window - thread_index() % 32 * TILE_COLUMNS));
      const u32 others = pending & (cut | partial | (SUMMARY_HAS_BIAS ? biased : 0));
      const u32 plain = pending & others - 1 & ~others;  // the steps before the first other one
      pending ^= plain, flags = 0, search(p);
      return count_bits(plain);
    }
    if (is_cut_at(column - TILE_COLUMNS)) return 0;
    const int count = maximum(0, column - maximum(begin, uncut_begin)) / TILE_COLUMNS;
    column -= count * TILE_COLUMNS;
    return count;
  }

  DEVICE bool is_last_step() const { return ends_head() && (SERIAL_HEADS == 1 || serial_head == SERIAL_HEADS - 1); }
  DEVICE bool ends_sum(const Params& p) const { return batch + p.batches >= p.sequences; }
  DEVICE bool is_cut() const { return is_cut_at(column); }
  DEVICE bool is_cut_at(int first) const { return u32(first - uncut_begin) >= uncut_span; }
  DEVICE bool has_mask() const { return HAS_MASK && (!HAS_SUMMARY || flags & HAS_HIDDEN); }
  DEVICE bool has_bias() const { return HAS_BIAS && (!SUMMARY_HAS_BIAS || flags & IS_BIASED); }

  // The softmax can apply a scale for free, if that keeps the order of the scores. `modify` applies any other.
  DEVICE bool defers_scale() const { return !HAS_SCORE_FACTOR || (scale > 0x1p-60f && scale < 0x1p60f); }
  DEVICE float score_unit(const Params& p) const { return !HAS_SCORE_FACTOR ? score_scale(p) : defers_scale() ? scale : 1; }

  // How many tiles away, in a direction of 1 or -1, the nearest job is that takes the current step too. 0 if none does.
  DEVICE int distance_to_sharer(const Params& p, int direction) const {
    Job other = *this;
    for (int nearest = 1;; nearest += 32) {
      other.row = opaque(row) + direction * TILE_ROWS * (nearest + HAS_SUMMARY * (thread_index() % 32));
      const bool is_in_band = column >= 0 && u32(other.row) < u32(rows) && other.row + low < column + TILE_COLUMNS &&
                              column < smaller(rows, other.row + TILE_ROWS) + high;
      if (!HAS_SUMMARY) return is_in_band;
      if (const u32 found = ballot(is_in_band && other.flags_of_step(p, column) & HAS_VISIBLE))
        return nearest + lowest_bit(found);
      if (ballot(!is_in_band)) return 0;
    }
  }

  // The Point of a score of the current step.
  DEVICE Point point(int tile_row, int position, int column) const {
    return IS_TRANSPOSED ? Point{batch, column, position, head + serial_head}
                         : Point{batch, position, column, head_of(tile_row)};
  }

 private:
  DEVICE bool next_tile(const Params& p) {
    if (SUMS_SCORES && round >= 0 && !ends_sum(p)) return batch += p.batches, true;
    if constexpr (IS_DYNAMIC) {
      // Where jobs wait for earlier ones, none may belong to a block that has not started.
      int i = ++round || ADDS_DQ ? -1 : block_index();
      if (is_scheduler) {
        while (i < 0 || (i < p.jobs && !place(p, i)))
          i = shuffle(thread_index() % 32 ? 0 : !ADDS_DQ * block_count() + atomic_add(job_counter(p), 1), 0);
        publish_job(round, i);
        return i < p.jobs;
      }
      i = receive_job(round);
      return i < p.jobs && (place(p, i), true);
    } else {
      while (true) {  // To balance PERSISTENT blocks, every other round runs backwards.
        const int block = ++round % 2 && PERSISTENT ? block_count() - 1 - block_index() : block_index();
        const int i = round * block_count() + block;
        if (i >= p.jobs) return false;
        if (place(p, i)) return true;
      }
    }
  }

  // Finds job i's tile, and says whether that has results to store. Jobs are ordered in sections of heads whose operands
  // fit in L2, the longest first. If the schedule `alternates`, every other section runs backwards. Several sweeps
  // through the sections leave only short jobs for the end.
  DEVICE bool place(const Params& p, int i) {
    part = u32(i) % VALUE_PARTS, i = u32(i) / VALUE_PARTS;
    const int in_section = take_narrow(i, p.section), rank = take_narrow(i, p.tiles);
    split = take_narrow(i, p.splits);
    const bool is_rising = IS_TRANSPOSED != (PERSISTENT && !IS_DYNAMIC && (p.sections.value - 1 - i) & p.alternates);
    row = (is_rising ? rank : int(p.tiles.value) - 1 - rank) * TILE_ROWS;
    if (int sweep = i; ADDS_DQ) i = take_narrow(sweep, p.sections), row += sweep * int(p.tiles.value) * TILE_ROWS;
    i = i * int(p.section.value) + in_section;
    const bool is_spare = ADDS_DQ && (i >= p.batches * p.heads || row >= p.keys);  // in a short last section or sweep
    if (IS_BATCH_INNER) batch = take_narrow(i, p.batches), head = i;
    else head = take_narrow(i, p.heads), batch = i;
    head *= PACKED_HEADS * SERIAL_HEADS;
    return !is_spare && (!SKIPS_JOBS || position(0) < count_stored(p, batch));
  }

  DEVICE bool ends_head() const { return HAS_SUMMARY ? !pending : column <= begin; }

  DEVICE void first_step(const Params& p) {
    if (HAS_SUMMARY) window = last + 32 * TILE_COLUMNS, pending = 0, search(p), take_pending(p);
    else column = last;
  }

  DEVICE void take_pending(const Params& p) {
    const u32 step = pending & -pending;
    column = step ? window - lowest_bit(step) * TILE_COLUMNS : -TILE_COLUMNS;
    flags = (partial & step ? HAS_HIDDEN : 0) | (SUMMARY_HAS_BIAS && biased & step ? IS_BIASED : 0);
    pending ^= step, search(p);
  }

  // Moves the window on until it has a step to take, or none remains.
  DEVICE void search(const Params& p) {
    while (!pending && window - 32 * TILE_COLUMNS >= begin) {
      window -= 32 * TILE_COLUMNS;
      const int own = window - thread_index() % 32 * TILE_COLUMNS;
      const u32 found = own >= begin ? flags_of_step(p, own) : 0;
      pending = ballot(found & HAS_VISIBLE), partial = ballot(found & HAS_HIDDEN);
      if (SUMMARY_HAS_BIAS) biased = ballot(found & IS_BIASED);
    }
  }

  DEVICE u32 flags_of_step(const Params& p, int first) const {
    constexpr int ROW_BLOCKS = ceil_div(ceil_div(TILE_ROWS, PACKED_HEADS), BLOCK) + (PACKED_HEADS > 1);
    const int bottom = smaller(position(TILE_ROWS - 1), rows - 1);
    u32 found = 0;
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i)
#pragma unroll
      for (int j = 0; j < TILE_COLUMNS; j += BLOCK)
        found |= *flags_at(p, point(0, smaller(position(0) + i * BLOCK, bottom), smaller(first + j, columns - 1)));
    return found;
  }
};
