// Matrix-vector products that stream their matrices at the memory's speed.
//
// A block's threads share out K: each holds ITEMS vectors of WIDTH elements of X, in registers. The block takes ROWS
// rows of each matrix, and has all of their loads in flight while it loads or computes X. Nothing is split between
// blocks, so the sums have a fixed order.
//
// Expects from streaming.py, besides the constants above:
//   THREADS, BLOCKS_PER_SM        the launch bounds
//   LENGTH, p.columns             K, and the rows of a matrix
//   p.prefetching                 the blocks that prefetch: half of those that the GPU holds at once, as more was slower
//   SHARED_BYTES, Accumulator     the space for one all-reduce, and the arithmetic type
//   MATRICES, Matrix0, Matrix1    one or two matrices, whose rows run along COLUMN; see access.cuh
//   fetch_vector(block)           loads what X needs, and returns the function that computes the thread's part
//   epilogue()                    the fused work on the sums

constexpr int WARPS = THREADS / 32;
static_assert(THREADS % 32 == 0 && ROWS <= THREADS && LENGTH % WIDTH == 0 && LENGTH <= ITEMS * THREADS * WIDTH);

template <class T> using Fragment = Vec<Vec<typename T::Type, WIDTH>, ITEMS>;

struct Block {
  const Params& p;

  DEVICE Point at(Index row, int item) const { return {0, 0, row, (item * THREADS + thread_index()) * WIDTH}; }
  DEVICE bool has(int item) const { return (item + 1) * THREADS * WIDTH <= LENGTH || at(0, item)[K] < LENGTH; }

  template <class T> DEVICE Fragment<T> get() const {
    Fragment<T> items;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) items[item] = load<T, WIDTH>(p, at(0, item), has(item));
    return items;
  }

  template <class T> DEVICE void prefetch(Index first) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int item = 0; item < ITEMS; ++item)
        if (has(item) && first + row < p.columns) prefetch_to_l2(T::address(p, locate<T>(p, at(first + row, item))));
  }

  template <class T> DEVICE auto rows(Index first) const {
    Vec<Fragment<T>, ROWS> fragments;
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int item = 0; item < ITEMS; ++item)
        fragments[row][item] = load_once<T>(p, at(first + row, item), has(item) && first + row < p.columns);
    return fragments;
  }

  template <class Visit> DEVICE void sweep(Visit visit) const {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      if (has(item)) visit(item);
  }

  template <class State> DEVICE State collect(int slot) const {
    State total = cell<State>(slot, 0);
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) total = total.with(cell<State>(slot, warp));
    return total;
  }

  template <class State> DEVICE State all_reduce(State state) const {
    static_assert(WARPS * sizeof(State) <= SHARED_BYTES);
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) state = state.with(shuffle_state(state, thread_index() % 32 ^ bit));
    if (thread_index() % 32 == 0) cell<State>(0, thread_index() / 32) = state;
    sync_block();
    state = collect<State>(0);
    sync_block();
    return state;
  }

  template <class State> DEVICE State& cell(int slot, int warp) const {
    return *reinterpret_cast<State*>(shared((slot * WARPS + warp) * sizeof(State)));
  }
};

using Sums = Vec<Total<Accumulator>, MATRICES * ROWS>;

// The thread's part of each row's sum.
DEVICE Sums products(const Block& block, const auto& x, const auto&... matrices) {
  Sums sums;
  int count = 0;
  const auto multiply = [&](const auto& rows) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row, ++count)
      block.sweep([&](int item) {
        const auto a = cast<Accumulator>(x[item]), b = cast<Accumulator>(rows[row][item]);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums[count].value += a[i] * b[i];
      });
  };
  (multiply(matrices), ...);
  return sums;
}

// A butterfly reduction: each step halves a lane's sums, until it has one, which it leaves for `collect`.
DEVICE void publish_sums(const Block& block, Sums sums) {
  constexpr int COUNT = MATRICES * ROWS;
  static_assert(32 % COUNT == 0 && COUNT * WARPS * sizeof(Accumulator) <= SHARED_BYTES);
  const int lane = thread_index() % 32;
#pragma unroll
  for (int step = 1; step <= 5; ++step) {
    const int bit = 32 >> step, half = COUNT >> step;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i && i >= half) continue;
      const auto kept = lane & bit ? sums[i + half] : sums[i], sent = lane & bit ? sums[i] : sums[i + half];
      sums[i] = kept.with(shuffle_state(sent, lane ^ bit));
    }
  }
  if (lane % (32 / COUNT) == 0) block.cell<Total<Accumulator>>(lane / (32 / COUNT), thread_index() / 32) = sums[0];
}

DEVICE void multiply_rows(const Block& block, Index first, const auto& vector, const auto&... matrices) {
  publish_sums(block, products(block, vector(), matrices...));
  sync_block();
  if (const int row = thread_index(); row < ROWS && first + row < block.p.columns) {
    const auto sum = [&](int matrix) {
      return Vec<Accumulator, 1>{block.collect<Total<Accumulator>>(matrix * ROWS + row).value};
    };
    epilogue(Memory<1>{block.p, {0, 0, first + row, 0}}, sum(0), sum(MATRICES - 1));
  }
}

template <class... Matrix> DEVICE void run(const Block& block, Index first) {
  // Memory would idle while the previous kernel ends. L2 is coherent, so a prefetch is safe even if that kernel writes.
  if (block_index() < block.p.prefetching) (block.prefetch<Matrix>(first), ...);
  await_previous_kernel();
  const auto vector = fetch_vector(block);  // first, so that a norm need not wait for the matrices
  multiply_rows(block, first, vector, block.rows<Matrix>(first)...);
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  const Index first = Index(block_index()) * ROWS;
  if (first >= p.columns) return;
  if constexpr (MATRICES == 1) run<Matrix0>(Block{p}, first);
  else run<Matrix0, Matrix1>(Block{p}, first);
}
