// Which of attention's weights dropout keeps; ops/attention/dropout.py says how they are laid out.
//
// Expects ROUNDS, THRESHOLD, and p.mask_heads, p.query_groups and p.key_groups. A group is 4 positions.
#pragma once

#include "philox.cuh"

DEVICE u32 group_of(u32 position) { return position / 16 * 4 + position % 8 / 2; }

DEVICE u64 counter_of(const Params& p, const Point& at) {
  const u64 head = u64(at[BATCH]) * p.mask_heads + at[K];
  return (head * p.query_groups + group_of(at[ROW])) * p.key_groups + group_of(at[COLUMN]);
}

// One block's 16 decisions, shifted in from the top of each byte: bit 8 * key + 4 + query, by position in the groups.
DEVICE u32 draw(u32 earlier, u64 seed, u64 offset, u64 counter) {
  constexpr u32 ONES = 0x01010101, GAP = (128 - u32(THRESHOLD >> 32)) * ONES;
  const Vec<u32, 4> words = philox_words<ROUNDS>(seed, counter, offset);
  const u32 gap = i64(words[0] ^ words[1] ^ words[2] ^ words[3]) < THRESHOLD % (1ll << 32) ? GAP - ONES : GAP;
#pragma unroll
  for (int i = 0; i < 4; ++i)  // a byte's sum carries into its top bit if it reaches the threshold
    earlier = earlier >> 1 | (words[i] & 127 * ONES) + gap & 128 * ONES;
  return earlier;
}
