// Convolution with few channels in a group, depthwise above all. A thread computes WIDTH output channels for a strip
// of STRIP pixels along an image row, so that each input that it reads serves several outputs.
// The rows of A are the pixels of an image row, and those of B the taps along it with the channels of a group.
// The batch counts image rows, and the depth the remaining taps.

constexpr int SPAN = (STRIP - 1) * STRIDE + (TAPS - 1) * DILATION + 1;
constexpr int INPUTS = ceil_div(WIDTH, FILTERS) * CHANNELS;

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index line = Index(block_index()) * THREADS + thread_index();
  if (line >= p.threads) return;
  const Index column = take(line, p.vectors) * WIDTH, first = take(line, p.strips) * STRIP;

  Vec<Sum, WIDTH> sum[STRIP]{};
#pragma unroll UNROLL
  for (Index depth = 0; depth < p.depth; ++depth) {
    Vec<Sum, INPUTS> x[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
      x[i] = cast<Sum>(load<A, INPUTS>(p, {line, first * STRIDE + i, column / FILTERS * CHANNELS, depth}));
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap)
#pragma unroll
      for (int channel = 0; channel < CHANNELS; ++channel) {
        const auto w = cast<Sum>(load<B, WIDTH>(p, {0, tap * CHANNELS + channel, column, depth}));
#pragma unroll
        for (int i = 0; i < STRIP; ++i)
#pragma unroll
          for (int j = 0; j < WIDTH; ++j)
            sum[i][j] += x[i * STRIDE + tap * DILATION][j / FILTERS * CHANNELS + channel] * w[j];
      }
  }
#pragma unroll
  for (int i = 0; i < STRIP; ++i)
    epilogue(Memory<WIDTH>{p, {line, first + i, column, 0}, first + i < p.rows}, sum[i]);
}
