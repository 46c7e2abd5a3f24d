// Fprop and dgrad of few channels whose images are planes, as in NCHW, on the CUDA cores. The lanes of a warp are
// neighbours in an image row, so loads and stores coalesce. A thread has HEIGHT pixels of one column, for WIDTH filters.
//
// Expects Accumulator, THREADS, BLOCKS_PER_SM, WIDTH, HEIGHT, the vertical TAPS, STRIDE and DILATION, and:
//   A            the input, indexed by (image and group, y, x, k), where k covers the channels and the other axes' taps
//   B            the filter, indexed by (image and group, tap y, filter, k)
//   epilogue()   indexed by (image and group, y, filter, x)
//   Params::threads, across, tiles_down, vectors, down and k

constexpr int SPAN = (HEIGHT - 1) * STRIDE + (TAPS - 1) * DILATION + 1;

KERNEL(THREADS, BLOCKS_PER_SM) {
  await_previous_kernel();
  Index plane = Index(block_index()) * THREADS + thread_index();
  if (plane >= p.threads) return;
  const Index x = take(plane, p.across), top = take(plane, p.tiles_down) * HEIGHT, filter = take(plane, p.vectors) * WIDTH;

  Accumulator acc[HEIGHT][WIDTH]{};
#pragma unroll 1
  for (Index k = 0; k < p.k; ++k) {
    Accumulator column[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; ++i) column[i] = cast<Accumulator>(load<A, 1>(p, {plane, top * STRIDE + i, x, k})[0]);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const auto w = load<B, WIDTH>(p, {plane, tap, filter, k});
#pragma unroll
      for (int i = 0; i < HEIGHT; ++i)
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) acc[i][j] += column[i * STRIDE + tap * DILATION] * w[j];
    }
  }
#pragma unroll
  for (int j = 0; j < WIDTH; ++j)
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i)
      epilogue(Memory<1>{p, {plane, top + i, filter + j, x}, top + i < p.down}, Vec<Accumulator, 1>{acc[i][j]});
}
