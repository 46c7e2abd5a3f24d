// The kernel in which each thread computes WIDTH neighbouring columns of one row, by itself.
#pragma once

DEVICE void compute(const Params& p, Point at);

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index i = Index(block_index()) * THREADS + thread_index();
  if (i >= p.threads) return;
  // Where the input is contiguous along the rows, a warp covers a patch, so that reads and writes both coalesce.
  const Index lane = take(i, LANES), row = take(i, p.rows);
  const Index vector = i * LANES + lane;
  if (LANES == 1 || vector < p.vectors) compute(p, {0, row, vector * WIDTH, 0});
}
