// C = epilogue(A dequantize(Codes)) for an A of few rows, at the speed at which memory gives the codes: weights of 8 or 4
// bits, contiguous along K. A *line* is a column of them.
//
// A tile is ROWS rows by LINES lines. The SPLITS blocks of a cluster share out its K, and so do a block's warps. They add
// up their sums in a fixed order through shared memory. Codes go from global memory to registers, a round before their
// use, and are expanded there for mma.sync, whose M is the lines. A sum does not depend on the order of K, so they keep
// whatever order is cheapest to expand; A comes through shared memory, and is put in that order.
//
// Expects from quantized.py, besides the constants above:
//   THREADS, WARP_LINES, ITEMS        threads per block, a warp's lines, and a lane's loads of a line in each round
//   BLOCKS_PER_SM, SHARED_BYTES       what a block may take of an SM
//   SPAN                              so many adjacent codes of a lane share their scale and zero point
//   IS_SCALED_BY_LINE                 whether all of a line's codes do
//   p.rows, p.columns, p.k            the sizes
//   p.row_tiles, p.share              the tiles along the rows, and a block's part of K
//   A, Codes                          the operands; see access.cuh. Codes counts K in bytes
//   Format, Decoded                   the type of a code, and the 16-bit type that it is decoded to; see codes.cuh
//   SHIFT                             dequantize() gives the weights over 2 to this power
//   fetch_scaling(), dequantize()     load a span's scale and zero point, and apply them to what `Decoder::pair` gives
//   epilogue(), MMA_INSTRUCTION, ACCUMULATOR_REGISTER

constexpr int PER_BYTE = 8 / BITS<Format>, PAIRS = 2 * PER_BYTE;  // the latter in a word
constexpr int WIDTH = 16 * PER_BYTE, STEP = 4 * WIDTH;            // codes in a lane's load, and in those of four lanes
constexpr int WARPS_ACROSS = LINES / WARP_LINES, WARPS_ALONG_K = THREADS / 32 / WARPS_ACROSS;
constexpr int ROUND = WARPS_ALONG_K * ITEMS * STEP, STAGE_BYTES = 2 * ROWS * ROUND;
constexpr int LANE_CHUNKS = ITEMS * WIDTH / 8;  // of 8 codes, for each line in a round
constexpr bool HAS_TAIL = Params::k % (ITEMS * STEP);  // K ends within a warp's part of a round
// Loads share a scoreboard, so the next round's may start only after a use of this round's. That use is the first chunk's
// product, or else a copy to other registers, which costs more but keeps 8-bit integers in blocks from spilling.
constexpr bool COPIES_ROUNDS = (same<Format, i8> || same<Format, u8>) && !IS_SCALED_BY_LINE;
constexpr bool STAGES_FIRST = ROWS > 8;  // The copies of more rows need all of a round to land. Those of few can wait.
constexpr int SUMS_PITCH = LINES + 4;  // padded against bank conflicts
constexpr int OWNED = LINES / SPLITS;
// Shared memory holds two stages of A, and later the warps' sums. Then come a cluster's sums, and their barrier.
constexpr u32 BARRIER = SHARED_BYTES - 8, INBOX = SPLITS > 1 ? BARRIER - 4 * ROWS * LINES : SHARED_BYTES;
static_assert(ROWS % 8 == 0 && WARP_LINES % 16 == 0 && LINES % WARP_LINES == 0 && WIDTH % SPAN == 0 && SPAN % 8 == 0);
static_assert(sizeof(A::Type) == 2 && A::VECTOR == 8 && Codes::VECTOR == 16);
static_assert(2 * STAGE_BYTES <= INBOX && 4 * WARPS_ALONG_K * ROWS * SUMS_PITCH <= INBOX);

// What a lane loads of one line for one step.
struct Item {
  Vec<u32, 4> codes;
  Vec<Scaling, WIDTH / SPAN> scalings;
};
using Items = Vec<Item, WARP_LINES / 8>;
using Round = Vec<Items, ITEMS>;
// What a lane keeps for all of K.
struct Decoding {
  Decoder<Format, Decoded> decoder;
  Vec<Scaling, WARP_LINES / 8> scalings;  // if IS_SCALED_BY_LINE
};
using Sums = float[WARP_LINES / 16][ROWS / 8][4];

DEVICE int first_line() { return thread_index() / 32 % WARPS_ACROSS * WARP_LINES + thread_index() % 32 / 4; }
DEVICE int warp_k() { return thread_index() / 32 / WARPS_ACROSS * ITEMS * STEP; }  // within a round
DEVICE int lane_k() { return warp_k() + thread_index() % 4 * WIDTH; }

// Where a stage holds 8 elements of A. The swizzle spreads two rows of four lanes' loads over all the banks.
DEVICE u32 staged(int row, int chunk) { return 2 * row * ROUND + 16 * (chunk ^ (chunk >> 2 & 2 * (PER_BYTE - 1)) ^ (row & 1)); }

// The warps that have the same part of K copy its elements of A.
DEVICE void stage_rows(const Params& p, const Point& origin, Index end, int rows, u32 stage) {
  constexpr int CHUNKS = ITEMS * STEP / 8, DOWN = 32 * WARPS_ACROSS / CHUNKS;
  static_assert(DOWN % 2 == 0, "a thread's rows have the same swizzle");
  const int chunk = warp_k() / 8 + thread_index() % CHUNKS, top = thread_index() / CHUNKS % DOWN;
  const Point at{0, origin[ROW] + top, 0, origin[K] + 8 * chunk};
  if (origin[K] + warp_k() < end)
#pragma unroll
    for (int i = 0; i < ROWS; i += DOWN) {
      const Index below = A::row(p, at[ROW] + i).offset - A::row(p, at[ROW]).offset;  // a constant, if rows step evenly
      const u32 to = stage + staged(top, chunk) + 2 * i * ROUND;
      if (top + i < rows) copy_async<16>(to, A::address(p, locate<A>(p, at)) + below, !HAS_TAIL || at[K] < end);
    }
  commit_copies();
}

// Lines beyond the last repeat that, and need no predicate.
DEVICE Index column_of(const Params& p, const Point& origin, int octet) {
  const Index line = origin[COLUMN] + first_line() + 8 * octet;
  return Params::columns % LINES ? smaller<Index>(line, p.columns - 1) : line;
}

// Starts the loads of a round, if the warp has a part in it.
DEVICE void fetch(const Params& p, const Point& origin, Index end, Round& round) {
  if (origin[K] + warp_k() >= end) return;
#pragma unroll
  for (int octet = 0; octet < WARP_LINES / 8; ++octet)
#pragma unroll
    for (int step = 0; step < ITEMS; ++step) {
      const Index column = column_of(p, origin, octet);
      const Index k = (quotient(origin[K] + lane_k(), WIDTH) + 4 * step) * WIDTH;
      const bool is_inside = !HAS_TAIL || k < end;
      Item& item = round[step][octet];
      item.codes = reinterpret<Vec<u32, 4>>(load_once<Codes>(p, {0, 0, column, k / PER_BYTE}, is_inside));
#pragma unroll
      for (int span = 0; !IS_SCALED_BY_LINE && span < WIDTH / SPAN; ++span)
        item.scalings[span] = fetch_scaling(Memory<1>{p, {0, 0, column, k + span * SPAN}, is_inside});
    }
}

DEVICE void prefetch(const Params& p, const Point& origin, Index end) {
  constexpr int PER_LINE = ceil_div(ROUND / PER_BYTE, 128);  // lines of L2 for each line of codes
#pragma unroll
  for (u32 first = 0; first < LINES * PER_LINE; first += THREADS) {
    const u32 i = first + thread_index();
    const Index k = origin[K] + i % PER_LINE * 128 * PER_BYTE;
    const Point at{0, 0, origin[COLUMN] + Index(i / PER_LINE), quotient(k, PER_BYTE)};
    if (i < LINES * PER_LINE && at[COLUMN] < p.columns && k < end) prefetch_to_l2(Codes::address(p, locate<Codes>(p, at)));
  }
}

// Multiplies 8 codes of each lane's lines, the `chunk`th of its loads, by their elements of A.
DEVICE void multiply_chunk(const Params& p, const Decoding& decoding, const Items& items, int chunk,
                           const Vec<Vec<u32, 4>, ROWS / 8>& a, bool is_inside, Sums& sums) {
#pragma unroll
  for (int first = 0; first < 4; first += 2)
#pragma unroll
    for (int m = 0; m < WARP_LINES / 16; ++m) {
      Vec<u32, 4> weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Item& item = items[2 * m + i % 2];
        const int pair = 4 * chunk + first + i / 2;
        const Scaling& scaling = IS_SCALED_BY_LINE ? decoding.scalings[2 * m + i % 2] : item.scalings[8 * chunk / SPAN];
        weights[i] = dequantize(p, decoding.decoder.pair(item.codes[pair / PAIRS], pair % PAIRS), scaling);
        if (!is_inside) weights[i] = 0;  // The formula may make NaN of the zeros that were loaded.
      }
#pragma unroll
      for (int n = 0; n < ROWS / 8; ++n) mma<A::Type, A::Type>(sums[m][n], weights, a[n][first], a[n][first + 1]);
    }
}

// Pairs 8 adjacent elements of A as `Decoder::pair` does the codes.
DEVICE Vec<u32, 4> paired_like_codes(const Vec<u32, 4>& words) {
  Vec<u32, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int low = i / PAIRS * 2 * PAIRS + i % PAIRS;
    pairs[i] = pick_bytes(words[low / 2], words[(low + PAIRS) / 2], low % 2 ? 0x7632 : 0x5410);
  }
  return Decoder<Format, Decoded>::IS_INTERLEAVED ? pairs : words;
}

// Multiplies some of the chunks of a round, at whose start so much of K is `left`.
DEVICE void multiply_chunks(const Params& p, const Decoding& decoding, const Round& round, int rows,
                            u32 stage, Index left, int first, int last, Sums& sums) {
  if (Params::share % ROUND + Params::k % ROUND && warp_k() >= left) return;
#pragma unroll
  for (int i = first; i < last; ++i) {
    const int step = i / (WIDTH / 8), chunk = i % (WIDTH / 8);
    Vec<Vec<u32, 4>, ROWS / 8> a;
#pragma unroll
    for (int n = 0; n < ROWS / 8; ++n) {
      const u32 offset = staged(smaller(8 * n + thread_index() % 32 / 4, rows - 1), lane_k() / 8) ^ 16 * chunk;
      a[n] = paired_like_codes(read<Vec<u32, 4>>(shared(stage + offset + 2 * step * STEP)));
    }
    multiply_chunk(p, decoding, round[step], chunk, a, !HAS_TAIL || lane_k() + step * STEP < left, sums);
  }
}

DEVICE char* partial_sum(int warp, int row, int line) { return shared(4 * ((warp * ROWS + row) * SUMS_PITCH + line)); }
DEVICE u32 inbox(int sender, int row, int line) { return INBOX + 4 * ((sender * ROWS + row) * OWNED + line); }

DEVICE float sum_over_warps(int row, int line) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS_ALONG_K; ++warp) sum += read<float>(partial_sum(warp, row, line));
  return sum;
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  Index column_tile = block_index();
  const Index split = take(column_tile, SPLITS), row_tile = take(column_tile, p.row_tiles);
  Point origin{0, row_tile * ROWS, column_tile * LINES, split * p.share};
  const Index end = smaller<Index>(origin[K] + p.share, p.k);
  if (origin[COLUMN] >= p.columns) return;
  // Memory would idle while the previous kernel ends. L2 is coherent, so a prefetch is safe even if that kernel writes.
  prefetch(p, origin, end);
  if constexpr (SPLITS > 1) {
    if (thread_index() == 0) init_dsmem_barrier(BARRIER);
    join_cluster();
  }
  await_previous_kernel();

  const int rows = smaller<Index>(ROWS, p.rows - origin[ROW]);
  Decoding decoding{Decoder<Format, Decoded>(p.rows < 0)};
#pragma unroll
  for (int octet = 0; IS_SCALED_BY_LINE && octet < WARP_LINES / 8; ++octet)
    decoding.scalings[octet] = fetch_scaling(Memory<1>{p, {0, 0, column_of(p, origin, octet), 0}});
  Sums sums{};
  const auto run_round = [&](u32 stage, Round& now, Round& next) {
    const Index left = end - origin[K];
    origin[K] += ROUND;
    if (COPIES_ROUNDS) fetch(p, origin, end, next);
    await_copies<0>();
    WARPS_ACROSS > 1 ? sync_block() : sync_warp();  // This stage is full, and the other is free.
    if (STAGES_FIRST && origin[K] < end) stage_rows(p, origin, end, rows, stage ^ STAGE_BYTES);
    if (!COPIES_ROUNDS) {
      multiply_chunks(p, decoding, now, rows, stage, left, 0, 1, sums);
      fetch(p, origin, end, next);
    }
    if (!STAGES_FIRST && origin[K] < end) stage_rows(p, origin, end, rows, stage ^ STAGE_BYTES);
    multiply_chunks(p, decoding, now, rows, stage, left, !COPIES_ROUNDS, LANE_CHUNKS, sums);
  };
  Round even, odd;
  fetch(p, origin, end, even);
  stage_rows(p, origin, end, rows, 0);
  if constexpr (COPIES_ROUNDS) {
#pragma unroll 1
    for (u32 stage = 0; origin[K] < end; stage ^= STAGE_BYTES) odd = even, run_round(stage, odd, even);
  } else {
#pragma unroll 1
    while (origin[K] < end) {
      run_round(0, even, odd);
      if (origin[K] < end) run_round(STAGE_BYTES, odd, even);
    }
  }

  sync_block();  // The sums take the stages' memory.
#pragma unroll
  for (int m = 0; m < WARP_LINES / 16; ++m)
#pragma unroll
    for (int n = 0; n < ROWS / 8; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 8 * n + thread_index() % 4 * 2 + i % 2, line = first_line() + 16 * m + i / 2 * 8;
        write(partial_sum(thread_index() / 32 / WARPS_ACROSS, row, line), sums[m][n][i]);
      }
  sync_block();

  // Each block of a cluster finishes some of the lines.
  if constexpr (SPLITS > 1) {
    for (int i = thread_index(); i < rows * LINES; i += THREADS) {
      const int row = i / LINES, line = i % LINES;
      store_dsmem(line / OWNED, BARRIER, inbox(split, row, line % OWNED), reinterpret<u32>(sum_over_warps(row, line)));
    }
    await_dsmem_barrier(BARRIER, 0, 4 * rows * LINES);
  }
  for (int i = thread_index(); i < rows * OWNED; i += THREADS) {
    const int row = i / OWNED, line = i % OWNED;
    Vec<float, 1> total{};
#pragma unroll
    for (int sender = 0; sender < SPLITS; ++sender)
      total[0] += SPLITS > 1 ? read<float>(shared(inbox(sender, row, line))) : sum_over_warps(row, line);
    const Point at{0, origin[ROW] + row, origin[COLUMN] + split * OWNED + line, 0};
    if (at[COLUMN] < p.columns) epilogue(Memory<1>{p, at}, Vec<float, 1>{total[0] * (1 << SHIFT)});
  }
}
