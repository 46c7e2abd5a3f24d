// The kernel whose threads work independently. Each finds its point from its index, and calls `compute` for WIDEST
// adjacent columns of one row. If the row HAS_TAIL, each column after the whole vectors has a thread of its own.
//
// The header that includes this one defines `compute`. Both may use these names from kernel.py:
//   THREADS, LANES                  threads per block; adjacent threads that stay in one row
//   p.threads, p.rows               the numbers of threads and rows
//   p.vectors, p.whole              threads per row; those of them that have whole vectors
//   p.k, UNROLL, Accumulator        the length of a thread's inner loop, its unrolling, and the arithmetic type
//   A, B, ...                       the inputs; see access.cuh
//   epilogue(), prologue()          the fused pointwise work; the latter only if A::IS_COMPUTED

static_assert(THREADS % 32 == 0 && LANES >= 1);
static_assert(WIDEST >= 1 && (WIDEST & (WIDEST - 1)) == 0);

template <int WIDTH> DEVICE void compute(const Params& p, Point at);

// As `load`, for an input that a prologue may compute.
template <class T, int N> DEVICE auto input(const Params& p, const Point& at, bool is_wanted = true) {
  if constexpr (requires { T::IS_COMPUTED; }) {
    is_wanted &= T::contains(p, locate<T>(p, at));
    const auto values = prologue(Memory<N>{p, at, is_wanted});
    return is_wanted ? values : decltype(values){};
  } else {
    return load<T, N>(p, at, is_wanted);
  }
}

KERNEL(THREADS, 1) {
  Index i = Index(block_index()) * THREADS + thread_index();
  if (i >= p.threads) return;
  // If the input is contiguous across the rows, a warp covers a 2D patch, so that both loads and stores coalesce.
  const Index lane = take(i, LANES), row = take(i, p.rows);
  const Index vector = i * LANES + lane;
  if (LANES > 1 && vector >= p.vectors) return;
  await_previous_kernel();  // only now, as the first reads of the parameters are slow
  if constexpr (HAS_TAIL)
    if (vector >= p.whole) return compute<1>(p, {0, row, p.whole * (WIDEST - 1) + vector, 0});
  compute<WIDEST>(p, {0, row, vector * WIDEST, 0});
}
