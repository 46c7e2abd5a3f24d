// Transposes V, as wgmma takes TF32 and FP8 only with K, here the keys, innermost. Past a length it writes zeros.
//
// Each GROUP of keys is in the order in which `as_operand` leaves their weights. A thread moves 16 bytes of each key of
// a group, and neighbouring threads take the groups of a run, so that both reads and writes fill whole sectors.
//
// Expects From, To, GROUP, GROUPS_IN_RUN, count_keys(), p.threads, p.heads and p.runs.

using Type = From::Type;
constexpr int VECTOR = 16 / sizeof(Type);

DEVICE constexpr int key_at(int i) { return sizeof(Type) == 4 ? i % 4 * 2 + i / 4 : i / 4 * 2 + i % 2 + i / 2 % 2 * 8; }

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index batch = Index(block_index()) * THREADS + thread_index();
  if (batch >= p.threads) return;
  const int group = take(batch, GROUPS_IN_RUN), column = take(batch, From::COLUMNS / VECTOR) * VECTOR;
  const Index first = (take(batch, p.runs) * GROUPS_IN_RUN + group) * GROUP, head = take(batch, p.heads);
  const int keys = count_keys(p, batch);
  Vec<Vec<Type, VECTOR>, GROUP> vectors;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) {
    const Type* row = first + key_at(i) < keys ? From::row(p, batch, head, first + key_at(i)) : nullptr;
    vectors[i] = read_if<Type, VECTOR>(row + column, row);
  }
#pragma unroll
  for (int j = 0; j < VECTOR; ++j)
#pragma unroll
    for (int start = 0; start < GROUP; start += VECTOR) {
      Vec<Type, VECTOR> vector;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) vector[i] = vectors[start + i][j];
      write(To::row(p, batch, head, column + j) + first + start, vector);
    }
}
