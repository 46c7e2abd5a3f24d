// Transposes V, as wgmma takes TF32 and FP8 only with K, here the keys, innermost. Past a length it writes zeros.
//
// Each GROUP of keys is in the order in which `as_operand` leaves their weights. A thread moves one word of each key of
// a group, and neighbouring threads take the groups of a run, so that both reads and writes fill whole sectors.
//
// Expects From, To, GROUP, GROUPS_IN_RUN, count_keys(), p.threads, p.heads and p.runs.

using Type = From::Type;
constexpr int IN_WORD = 4 / sizeof(Type), VECTOR = 16 / sizeof(Type);

DEVICE constexpr int key_at(int i) { return IN_WORD == 1 ? i % 4 * 2 + i / 4 : i / 4 * 2 + i % 2 + i / 2 % 2 * 8; }

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index batch = Index(block_index()) * THREADS + thread_index();
  if (batch >= p.threads) return;
  const int group = take(batch, GROUPS_IN_RUN), column = take(batch, From::COLUMNS / IN_WORD) * IN_WORD;
  const Index first = (take(batch, p.runs) * GROUPS_IN_RUN + group) * GROUP, head = take(batch, p.heads);
  const int keys = count_keys(p, batch);
  Vec<Vec<Type, IN_WORD>, GROUP> words;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) {
    const Type* row = first + key_at(i) < keys ? From::row(p, batch, head, first + key_at(i)) : nullptr;
    words[i] = read_if<Type, IN_WORD>(row + column, row);
  }
#pragma unroll
  for (int j = 0; j < IN_WORD; ++j)
#pragma unroll
    for (int start = 0; start < GROUP; start += VECTOR) {
      Vec<Type, VECTOR> vector;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) vector[i] = words[start + i][j];
      write(To::row(p, batch, head, column + j) + first + start, vector);
    }
}
