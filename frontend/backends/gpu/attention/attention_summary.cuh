// Summarizes a mask. A warp takes one block, and each lane one of its keys.
//
// Expects is_visible() and bias(), the results Flags, QueryBits and KeyBits (void if not needed), and the mask's
// extents. Positions past those repeat the last one, so they change no flag.
#include "attention_flags.cuh"

template <class T> DEVICE void put(const Params& p, Index element, u32 word) {
  if constexpr (!same<T, void>) T::address(p)[element] = word;
}

KERNEL(THREADS, 1) {
  await_previous_kernel();
  const Index block = Index(block_index()) * (THREADS / 32) + thread_index() / 32, lane = thread_index() % 32;
  if (block >= p.blocks) return;
  Index batch = block;
  const Index key = smaller<Index>(take(batch, p.key_blocks) * BLOCK + lane, p.keys - 1);
  const Index first = take(batch, p.query_blocks) * BLOCK, head = take(batch, p.heads);

  u32 of_key = 0, of_query = 0;
  bool is_biased = false;
#pragma unroll 16
  for (int i = 0; i < BLOCK; ++i) {
    const Memory<1> site{p, {batch, smaller<Index>(first + i, p.queries - 1), key, head}};
    const bool is_seen = is_visible(site);
    is_biased |= is_seen & (bias(site) != 0), of_key |= u32(is_seen) << i;
  }
#pragma unroll
  for (int i = 0; i < BLOCK && !same<QueryBits, void>; ++i)
    if (const u32 word = ballot(of_key >> i & 1); lane == i) of_query = word;
  put<QueryBits>(p, block * BLOCK + lane, of_query), put<KeyBits>(p, block * BLOCK + lane, of_key);
  const u32 flags =
      (ballot(of_key) ? HAS_VISIBLE : 0) | (ballot(~of_key) ? HAS_HIDDEN : 0) | (ballot(is_biased) ? IS_BIASED : 0);
  if (lane == 0) put<Flags>(p, block, flags);
}
