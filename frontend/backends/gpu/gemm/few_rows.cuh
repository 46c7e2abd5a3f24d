// C = epilogue(A B) for an A of few rows, at the speed at which memory gives B. Both are contiguous along K.
//
// A block computes a TILE x TILE tile. Its warps share out K, and add up their sums in a fixed order through shared
// memory, so no second kernel is needed. Operands go from global memory straight to mma.sync: a sum does not depend on
// the order of K, so a lane's 16 adjacent bytes serve as its fragments for two instructions.
//
// Expects from few_rows.py:
//   THREADS, TILE, ITEMS              threads per block, the tile's side, and a lane's loads along K in each round
//   p.rows, p.columns, p.k            the sizes
//   p.row_tiles                       the tiles along the rows
//   A, B, epilogue()                  see access.cuh; and the fused work
//   MMA_INSTRUCTION, ACCUMULATOR_REGISTER
#pragma once

constexpr int WARPS = THREADS / 32, WIDTH = 8, STEP = 4 * WIDTH, ROUND = WARPS * ITEMS * STEP;
constexpr int ROUNDS_AHEAD = 2;  // that are on their way to L2
static_assert(TILE == 16 && THREADS == TILE * TILE && sizeof(A::Type) == 2 && A::VECTOR == WIDTH && B::VECTOR == WIDTH);

using Fragments = Vec<Vec<Vec<u32, 4>, ITEMS>, 2>;  // for each half of the tile's rows of A, or of its columns of B

// Visits the points that a lane loads in the round that starts at `origin`. SIDE is ROW for A, and COLUMN for B.
template <Side SIDE, class Visit> DEVICE void each_point(const Params& p, const Point& origin, Visit visit) {
  const int warp = thread_index() / 32, lane = thread_index() % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half)
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      Point at = origin;
      at[SIDE] += 8 * half + lane / 4, at[K] += (warp * ITEMS + item) * STEP + lane % 4 * WIDTH;
      visit(half, item, at, at[SIDE] < (SIDE == ROW ? p.rows : p.columns) && at[K] < p.k);
    }
}

template <class T, Side SIDE> DEVICE Fragments fetch(const Params& p, const Point& origin) {
  Fragments fragments;
  each_point<SIDE>(p, origin, [&](int half, int item, const Point& at, bool is_inside) {
    fragments[half][item] = reinterpret<Vec<u32, 4>>(load<T, WIDTH>(p, at, is_inside));
  });
  return fragments;
}

DEVICE void prefetch(const Params& p, Point origin, int rounds_ahead) {
  origin[K] += rounds_ahead * ROUND;
  each_point<COLUMN>(p, origin, [&](int, int, const Point& at, bool is_inside) {
    if (is_inside) prefetch_to_l2(B::address(p, locate<B>(p, at)));
  });
}

DEVICE char* partial_sum(int warp, int row, int column) { return shared(4 * ((warp * TILE + row) * TILE + column)); }

KERNEL(THREADS, 2) {
  Index column_tile = block_index();
  const Index row_tile = take(column_tile, p.row_tiles);
  Point origin{0, row_tile * TILE, column_tile * TILE, 0};
  if (origin[COLUMN] >= p.columns) return;
  // Memory would idle while the previous kernel ends. L2 is coherent, so a prefetch is safe even if that kernel writes.
#pragma unroll
  for (int round = 0; round < ROUNDS_AHEAD; ++round) prefetch(p, origin, round);
  await_previous_kernel();

  float sums[2][4]{};
#pragma unroll 1
  for (; origin[K] < p.k; origin[K] += ROUND) {
    const Fragments b = fetch<B, COLUMN>(p, origin), a = fetch<A, ROW>(p, origin);
    prefetch(p, origin, ROUNDS_AHEAD);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Vec<u32, 4> rows{a[0][item][i], a[1][item][i], a[0][item][i + 1], a[1][item][i + 1]};
#pragma unroll
        for (int half = 0; half < 2; ++half)
          mma<A::Type, B::Type>(sums[half], rows, b[half][item][i], b[half][item][i + 1]);
      }
  }

  const int thread = thread_index(), lane = thread % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      write(partial_sum(thread / 32, i / 2 * 8 + lane / 4, 8 * half + lane % 4 * 2 + i % 2), sums[half][i]);
  sync_block();
  Vec<float, 1> total{};
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) total[0] += read<float>(partial_sum(warp, thread / TILE, thread % TILE));
  const Point at{0, origin[ROW] + thread / TILE, origin[COLUMN] + thread % TILE, 0};
  if (at[ROW] < p.rows && at[COLUMN] < p.columns) epilogue(Memory<1>{p, at}, total);
}
