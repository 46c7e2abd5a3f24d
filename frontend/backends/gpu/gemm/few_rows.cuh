// epilogue(A B) for an A of few rows, at the speed at which memory gives B. Both are contiguous along K. B is one or two
// matrices; a *line* is a column of either.
//
// A tile is ROWS rows by LINES lines. The SPLITS blocks of a cluster share out its K, and so do a block's warps. They add
// up their sums in a fixed order through shared memory, so no second kernel is needed. Operands go from global memory
// straight to mma.sync: a sum does not depend on the order of K, so a lane's 16 adjacent bytes serve as its fragments
// for two instructions.
//
// Expects from few_rows.py, besides the constants above:
//   THREADS, WARP_LINES, ITEMS        threads per block, a warp's lines, and a lane's loads of a line in each round
//   PREFETCHED_K, SHARED_BYTES        the elements of each line that a block prefetches, and the size of `Shared`
//   p.rows, p.columns, p.k            the sizes
//   p.row_tiles, p.share              the tiles along the rows, and a block's part of K
//   A, MATRICES, Matrix0, Matrix1     the operands; see access.cuh
//   epilogue(), MMA_INSTRUCTION, ACCUMULATOR_REGISTER

constexpr int WIDTH = 8, STEP = 4 * WIDTH;  // elements along K in a lane's load, and in those of four lanes
constexpr int WARPS_ACROSS = LINES / WARP_LINES, WARPS_ALONG_K = THREADS / 32 / WARPS_ACROSS;
constexpr int ROUND = WARPS_ALONG_K * ITEMS * STEP, COLUMNS = LINES / MATRICES;
constexpr int OWNED = ROWS * COLUMNS / SPLITS;  // the outputs that each block of a cluster finishes
static_assert(ROWS % 8 == 0 && WARP_LINES % 16 == 0 && LINES % WARP_LINES == 0 && ROWS * COLUMNS % SPLITS == 0);
static_assert(sizeof(A::Type) == 2 && A::VECTOR == WIDTH && Matrix0::VECTOR == WIDTH && Matrix1::VECTOR == WIDTH);

struct Shared {
  float sums[WARPS_ALONG_K][ROWS][LINES + 4];  // padded against bank conflicts
  u64 barrier;
  float inbox[SPLITS][MATRICES][SPLITS > 1 ? OWNED : 2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
constexpr u32 BARRIER = sizeof(Shared::sums), INBOX = BARRIER + sizeof(Shared::barrier);

template <int OCTETS> using Fragments = Vec<Vec<Vec<u32, 4>, ITEMS>, OCTETS>;  // of so many times 8 rows or lines

struct Tile {
  const Params& p;
  Index row, column, end;  // where it starts, and where the block's part of K ends

  // The matrices take turns, each with 8 lines.
  static DEVICE int matrix_of(int line) { return line / 8 % MATRICES; }
  static DEVICE int column_of(int line) { return line / (8 * MATRICES) * 8 + line % 8; }
  static DEVICE int line_of(int matrix, int column) { return (column / 8 * MATRICES + matrix) * 8 + column % 8; }

  template <class T> DEVICE auto fetch(Point at, bool is_inside) const {
    at[K] += thread_index() / 32 / WARPS_ACROSS * ITEMS * STEP + thread_index() % 4 * WIDTH;
    Vec<Vec<u32, 4>, ITEMS> items;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item, at[K] += STEP) {
      const bool is_wanted = is_inside && at[K] < end;
      items[item] = reinterpret<Vec<u32, 4>>(same<T, A> ? load<T, WIDTH>(p, at, is_wanted) : load_once<T>(p, at, is_wanted));
    }
    return items;
  }

  DEVICE auto rows(Index k) const {
    Fragments<ROWS / 8> fragments;
#pragma unroll
    for (int octet = 0; octet < ROWS / 8; ++octet) {
      const Point at{0, row + 8 * octet + thread_index() % 32 / 4, 0, k};
      fragments[octet] = fetch<A>(at, at[ROW] < p.rows);
    }
    return fragments;
  }

  DEVICE auto lines(Index k) const {
    const Index first = column + thread_index() / 32 % WARPS_ACROSS * (WARP_LINES / MATRICES) + thread_index() % 32 / 4;
    Fragments<WARP_LINES / 8> fragments;
#pragma unroll
    for (int octet = 0; octet < WARP_LINES / 8; ++octet) {
      const Point at{0, 0, first + column_of(8 * octet), k};
      const bool is_inside = at[COLUMN] < p.columns;
      fragments[octet] = matrix_of(8 * octet) ? fetch<Matrix1>(at, is_inside) : fetch<Matrix0>(at, is_inside);
    }
    return fragments;
  }

  DEVICE void prefetch(Index k) const {
    constexpr int LANES = THREADS / COLUMNS, CACHE_LINE = 128 / sizeof(A::Type);
    Point at{0, 0, column + thread_index() / LANES, k + thread_index() % LANES * CACHE_LINE};
    for (; at[COLUMN] < p.columns && at[K] < smaller(end, k + PREFETCHED_K); at[K] += LANES * CACHE_LINE) {
      prefetch_to_l2(Matrix0::address(p, locate<Matrix0>(p, at)));
      if (MATRICES > 1) prefetch_to_l2(Matrix1::address(p, locate<Matrix1>(p, at)));
    }
  }

  // Leaves each warp's sums in shared memory.
  DEVICE void multiply(Index k, Shared& memory) const {
    float sums[WARP_LINES / 16][ROWS / 8][4]{};
#pragma unroll 1
    for (; k < end; k += ROUND) {
      const auto b = lines(k);
      const auto a = rows(k);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item)
#pragma unroll
        for (int i = 0; i < 4; i += 2)
#pragma unroll
          for (int m = 0; m < WARP_LINES / 16; ++m) {
            const auto &low = b[2 * m][item], &high = b[2 * m + 1][item];
#pragma unroll
            for (int n = 0; n < ROWS / 8; ++n)
              mma<A::Type, A::Type>(sums[m][n], {low[i], high[i], low[i + 1], high[i + 1]}, a[n][item][i], a[n][item][i + 1]);
          }
    }
    const int warp = thread_index() / 32, lane = thread_index() % 32, first = warp % WARPS_ACROSS * WARP_LINES + lane / 4;
#pragma unroll
    for (int m = 0; m < WARP_LINES / 16; ++m)
#pragma unroll
      for (int n = 0; n < ROWS / 8; ++n)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          memory.sums[warp / WARPS_ACROSS][8 * n + lane % 4 * 2 + i % 2][first + 16 * m + i / 2 * 8] = sums[m][n][i];
  }

  DEVICE void finish(int output, auto sum) const {
    const Point at{0, row + output / COLUMNS, column + output % COLUMNS, 0};
    if (at[ROW] < p.rows && at[COLUMN] < p.columns)
      epilogue(Memory<1>{p, at}, Vec<float, 1>{sum(0)}, Vec<float, 1>{sum(MATRICES - 1)});
  }
};

DEVICE float sum_over_warps(const Shared& memory, int matrix, int output) {
  float sum = 0;
#pragma unroll
  for (const auto& sums : memory.sums) sum += sums[output / COLUMNS][Tile::line_of(matrix, output % COLUMNS)];
  return sum;
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  Shared& memory = *reinterpret_cast<Shared*>(shared(0));
  Index column_tile = block_index();
  const Index split = take(column_tile, SPLITS), row_tile = take(column_tile, p.row_tiles), k = split * p.share;
  const Tile tile{p, row_tile * ROWS, column_tile * COLUMNS, smaller<Index>(k + p.share, p.k)};
  if (tile.column >= p.columns) return;
  // Memory would idle while the previous kernel ends. L2 is coherent, so a prefetch is safe even if that kernel writes.
  tile.prefetch(k);
  if constexpr (SPLITS > 1) {
    if (thread_index() == 0) init_dsmem_barrier(BARRIER);
    join_cluster();
  }
  await_previous_kernel();
  tile.multiply(k, memory);
  sync_block();

  if constexpr (SPLITS > 1) {
    for (int output = thread_index(); output < ROWS * COLUMNS; output += THREADS)
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; ++matrix) {
        const u32 to = INBOX + 4 * ((split * MATRICES + matrix) * OWNED + output % OWNED);
        store_dsmem(output / OWNED, BARRIER, to, reinterpret<u32>(sum_over_warps(memory, matrix, output)));
      }
    await_dsmem_barrier(BARRIER, 0, sizeof(Shared::inbox));
  }
#pragma unroll 1
  for (int output = thread_index(); output < OWNED; output += THREADS)
    tile.finish(split * OWNED + output, [&](int matrix) {
      if constexpr (SPLITS == 1) return sum_over_warps(memory, matrix, output);
      float sum = 0;
#pragma unroll
      for (const auto& sums : memory.inbox) sum += sums[matrix][output];
      return sum;
    });
}
