// Turns a grouped matmul's offsets into the table that schedule.cuh reads. It is one warp.
//
// The p.rows rows fall into segments: those before the first group, each of the p.groups groups, and those after the
// last. Whatever the offsets are, the segments are in order and cover the rows once. If SEGMENTED is ROW, the table has
// an entry for each TILE_ROWS of each segment, in bands of up to BAND_TILES; if it is K, one for each group.
//
// Expects Params::offsets, offset_stride, offset_count, experts and table, and STARTS_AT_ZERO: the offsets omit that.
#include "segment.cuh"

DEVICE Index given_end(const Params& p, Index segment) {
  const Index position = segment - STARTS_AT_ZERO;
  if (position < 0) return 0;
  if (position >= p.offset_count) return p.rows;
  return Index(minimum(maximum(i64(p.offsets[position * p.offset_stride]), i64(0)), i64(p.rows)));
}

// The inclusive scan over the warp's lanes.
template <class Monoid> DEVICE Index scanned(Monoid state, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Monoid earlier = shuffle_state(state, (lane - distance) & 31);
    if (lane >= distance) state = earlier.with(state);
  }
  return state.value;
}

KERNEL(32, 1) {
  await_previous_kernel();
  const int lane = thread_index();
  Index reached = 0, entries = 0;
  for (Index first = 0; first < p.groups + 2; first += 32) {
    const Index segment = first + lane, end = scanned(Greatest<Index>{maximum(reached, given_end(p, segment))}, lane);
    const Index before = shuffle_state(end, (lane - 1) & 31), start = lane ? before : reached;
    const bool is_group = within(segment - 1, p.groups);
    const Index own = SEGMENTED == ROW ? (end - start + TILE_ROWS - 1) / TILE_ROWS : is_group;
    const Index total = scanned(Total<Index>{own}, lane), expert = is_group ? (segment - 1) % p.experts : -1;
    for (Index i = 0, number = entries + total - own; i < own; ++i) {
      const Index top = i - i % BAND_TILES, tiles = smaller<Index>(own - top, BAND_TILES);
      entry(p.table, number + i) = {expert, start + top * TILE_ROWS, end, int(number + top), int(tiles)};
    }
    reached = shuffle_state(end, 31), entries += shuffle_state(total, 31);
  }
  if (lane == 0) p.table[0] = entries, p.table[1] = 0;
}
