// Transposes V, as wgmma takes TF32 and FP8 only with K, here the keys, innermost. Past a length it writes zeros.
//
// Each GROUP of keys is in the order in which `as_operand` leaves their weights. A thread moves 16 bytes of each key of
// a group, and neighbouring threads take the groups of a run, so that both reads and writes fill whole sectors.
//
// Expects From, To, GROUP, GROUPS_IN_RUN, count_keys(), p.threads, p.heads and p.runs.

using Type = From::Type;
constexpr int IN_WORD = 4 / sizeof(Type), VECTOR = 16 / sizeof(Type);

DEVICE constexpr int key_at(int i) { return IN_WORD == 1 ? i % 4 * 2 + i / 4 : i / 4 * 2 + i % 2 + i / 2 % 2 * 8; }

// Element j of the same word in each of IN_WORD consecutive rows.
DEVICE u32 gathered(const Vec<u32, 4>* rows, int word, int j) {
  if constexpr (IN_WORD == 1) return rows[0][word];
  const auto pair = [&](int i) { return pick_bytes(rows[i][word], rows[i + 1][word], j < 2 ? 0x5140 : 0x7362); };
  return pick_bytes(pair(0), pair(2), j % 2 ? 0x7632 : 0x5410);
}

KERNEL(THREADS, 1) {
  await_previous_kernel();
  Index batch = Index(block_index()) * THREADS + thread_index();
  if (batch >= p.threads) return;
  const int group = take(batch, GROUPS_IN_RUN), column = take(batch, From::COLUMNS / VECTOR) * VECTOR;
  const Index first = (take(batch, p.runs) * GROUPS_IN_RUN + group) * GROUP, head = take(batch, p.heads);
  const int keys = count_keys(p, batch);
  Vec<Vec<u32, 4>, GROUP> rows;
#pragma unroll
  for (int i = 0; i < GROUP; ++i) {  // No branch, so that the loads overlap.
    const bool is_real = first + key_at(i) < keys;
    const Type* row = From::row(p, batch, head, is_real ? first + key_at(i) : 0);
    rows[i] = reinterpret<Vec<u32, 4>>(read_if<u32, 4>(row + column, is_real && row));
  }
#pragma unroll
  for (int j = 0; j < VECTOR; ++j)
#pragma unroll
    for (int start = 0; start < GROUP; start += VECTOR) {
      Vec<u32, 4> vector;
#pragma unroll
      for (int i = 0; i < 4; ++i) vector[i] = gathered(&rows[start + i * IN_WORD], j / IN_WORD, j % IN_WORD);
      write(To::row(p, batch, head, column + j) + first + start, vector);
    }
}
