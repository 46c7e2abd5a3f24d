// An entry of a grouped matmul's table; see segment_table.cuh.
#pragma once

struct alignas(16) Segment {
  i64 expert;  // or -1, for rows that are in no group
  i64 start, end;
  int first, tiles;  // of a band of rows: the number of its first entry, and how many entries repeat that one
};
static_assert(sizeof(Segment) == 32, "segments.py sizes the table");

// The table's first word is the count of the entries, and its second the counter of tile_queue.cuh. The entries start one
// Segment later.
DEVICE Segment& entry(const i64* table, Index number) { return ((Segment*)table)[number + 1]; }
