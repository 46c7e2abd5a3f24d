// The tile scheduler: maps a tile's number to its place in the GEMM.
//
// Expects TILE_ROWS, TILE_COLUMNS, TILE_K, RASTER_GROUP and CLUSTER, and in Params: row_clusters, raster_groups, batches,
// k_tiles and k_tiles_per_split.
#pragma once

struct WorkTile {
  Point origin;        // the tile's first element, with the K at which its split starts
  Index output_batch;  // counts splits too, as each split of K stores its own partial sums
  int k_tiles;         // in this split
};

// Tiles run down groups of RASTER_GROUP column tiles, so that concurrent tiles share their operands in L2. The
// CLUSTER blocks of a cluster take tiles that lie one below the other.
DEVICE WorkTile work_tile_at(const Params& p, Index tile) {
  const Index rank = take(tile, CLUSTER), in_group = take(tile, RASTER_GROUP);
  const Index row = take(tile, p.row_clusters) * CLUSTER + rank, group = take(tile, p.raster_groups);
  const Index output_batch = tile, batch = take(tile, p.batches), first = tile * p.k_tiles_per_split;
  const Point origin{batch, row * TILE_ROWS, (group * RASTER_GROUP + in_group) * TILE_COLUMNS, first * TILE_K};
  return {origin, output_batch, int(smaller<Index>(p.k_tiles - first, p.k_tiles_per_split))};
}
