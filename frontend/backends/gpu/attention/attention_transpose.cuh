// Transposes each step's tile of V, as wgmma takes TF32 only with K, here the keys, innermost.
//
// To is V padded to whole tiles and slabs, and is loaded as V would be. In shared memory a tile then has a slab for each
// 32 keys, with a line for each column. In each 8 keys the even ones come first; see `as_operand`. A thread moves 8.
//
// Expects From, To, TILE_COLUMNS, p.threads, p.heads and p.tiles.

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index batch = Index(block_index()) * THREADS + thread_index();
  if (batch >= p.threads) return;
  const int eighth = take(batch, 4), line = take(batch, TILE_COLUMNS * To::COLUMNS / 32);
  const Index first = take(batch, p.tiles) * TILE_COLUMNS, head = take(batch, p.heads);
  const int column = line % To::COLUMNS;
  Vec<Vec<float, 4>, 2> values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Index key = first + line / To::COLUMNS * 32 + eighth * 8 + i;
    const bool is_real = key < From::rows(p, batch) && column < From::COLUMNS;
    values[i % 2][i / 2] = read_if<float, 1>(From::row(p, batch, head, key) + column, is_real)[0];
  }
  float* to = To::row(p, batch, head, first + line % TILE_COLUMNS) + line / TILE_COLUMNS * 32 + eighth * 8;
  write(to, values[0]), write(to + 4, values[1]);
}
