// The tile scheduler: maps a tile's number to its place in the GEMM.
//
// Expects TILE_ROWS, COLUMN_STEP (a tile's columns of each matrix), TILE_K, RASTER_GROUP, CLUSTER_ROWS, CLUSTER_COLUMNS
// and CLUSTER_SPLITS, and in Params: row_clusters, raster_groups, batches, k_tiles and k_tiles_per_split.
//
// A tile has the same rows of LAYERS successive batches, which count as one here; see pooling.py. Mostly LAYERS is 1.
//
// In a grouped matmul, one side is SEGMENTED, as the table Params::segments says. Otherwise SEGMENTED is BATCH.
//   ROW  a band of one expert's rows has an entry for each of its tiles. The expert is B's batch. Rows in no group have
//        no K tiles.
//   K    an entry is an output matrix, and its start is the operands' batch. The K tiles end where the segment does, so
//        the first may start at a negative K, where the operands read as zero.
#pragma once

#include "segment.cuh"

struct WorkTile {
  Point origin;        // the tile's first element, with the K at which its split starts
  Index output_batch;  // counts splits too, as each split of K stores its own partial sums
  int k_tiles;         // in this split
  Index row_end;       // rows from here on are not stored
  int product = 0;     // see wgmma.cuh
};

// The blocks of a cluster take so many neighbouring tiles.
constexpr int CLUSTER = CLUSTER_ROWS * CLUSTER_COLUMNS;
static_assert(SEGMENTED != ROW || CLUSTER_ROWS == 1, "tiles that lie one below the other may have different experts");
static_assert(SEGMENTED == ROW || RASTER_GROUP % CLUSTER_COLUMNS == 0);

DEVICE Index tile_count(const auto& p) {
  if constexpr (SEGMENTED == ROW) return Index(p.segments[0]) * p.raster_groups * RASTER_GROUP;
  else return p.tiles;
}

// Tiles run down groups of RASTER_GROUP column tiles, so that concurrent tiles share their operands in L2.
// CLUSTER_SPLITS blocks divide a split of one tile.
DEVICE WorkTile work_tile_at(const auto& p, Index tile) {
  const Index rank = take(tile, SEGMENTED == ROW ? CLUSTER_COLUMNS : CLUSTER_ROWS), part = take(tile, CLUSTER_SPLITS);
  if constexpr (SEGMENTED == ROW) {  // Here they run down a band of one expert's rows.
    const Index across = p.raster_groups * RASTER_GROUP / CLUSTER;
    const Segment band = entry(p.segments, quotient(tile, across));
    tile -= band.first * across;
    const Index row = Index(band.start) + take(tile, Index(band.tiles)) * TILE_ROWS;
    const Point origin{Index(band.expert), row, (tile * CLUSTER + rank) * COLUMN_STEP, 0};
    return {origin, 0, band.expert < 0 ? 0 : int(p.k_tiles), Index(band.end)};
  }
  const Index in_group = take(tile, RASTER_GROUP);
  const Index row = take(tile, p.row_clusters) * CLUSTER_ROWS + rank, group = take(tile, p.raster_groups);
  const Index output_batch = tile, batch = take(tile, p.batches);
  const Index first = (tile * CLUSTER_SPLITS + part) * p.k_tiles_per_split;
  Point origin{batch * LAYERS, row * (TILE_ROWS / LAYERS), (group * RASTER_GROUP + in_group) * COLUMN_STEP, first * TILE_K};
  int k_tiles = int(smaller<Index>(p.k_tiles - first, p.k_tiles_per_split));
  if constexpr (CLUSTER_SPLITS > 1) k_tiles = maximum(k_tiles, 0);
  if constexpr (SEGMENTED == K) {
    const Segment summed = entry(p.segments, batch);
    const Index length = Index(summed.end - summed.start);
    k_tiles = int((length + TILE_K - 1) / TILE_K);
    origin[BATCH] = Index(summed.start), origin[K] = length - Index(k_tiles) * TILE_K;
  }
  return {origin, output_batch, k_tiles, p.rows};
}

// For a kernel with a thread block for each tile that there may be. It waits for the table of segments.
DEVICE bool is_spare_block(const Params& p) {
  if (SEGMENTED) await_previous_kernel();
  return SEGMENTED && block_index() >= tile_count(p);
}
