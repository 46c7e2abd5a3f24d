// The scales of one K tile of FP8 operands. A producer warp brings them to shared memory, and the consumers multiply the
// K tile's sums by them as they promote those.
//
// Expects from block_scales.py, if BLOCK_SCALED:
//   row_scale(), column_scale()    the scale of A's or B's element at a point
// and from wgmma.py COLUMN_SPAN: so many adjacent columns of a tile share a scale. It is 1 or WGMMA_COLUMNS.
#pragma once

constexpr int COLUMN_SCALES = TILE_COLUMNS / COLUMN_SPAN;
constexpr u32 SCALES_PITCH = BLOCK_SCALED ? 4 * (TILE_ROWS + ceil_div(COLUMN_SCALES, 2) * 2) : 0;  // of each stage

// A producer lane's part. Rows and columns beyond the last repeat that.
struct LoadedScales {
  float rows[TILE_ROWS / 32], columns[ceil_div(COLUMN_SCALES, 32)];

  DEVICE void fetch(const auto& p, const Point& origin, int lane) {
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 32; ++i)
      rows[i] = row_scale(p, Point{origin[BATCH], smaller<Index>(origin[ROW] + 32 * i + lane, p.rows - 1), 0, origin[K]});
#pragma unroll
    for (int i = 0; 32 * i < COLUMN_SCALES; ++i) {
      const Index column = origin[COLUMN] + smaller(32 * i + lane, COLUMN_SCALES - 1) * COLUMN_SPAN;
      columns[i] = column_scale(p, Point{origin[BATCH], 0, smaller<Index>(column, p.columns - 1), origin[K]});
    }
  }

  DEVICE void store(u32 to, int lane) const {
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 32; ++i) write(shared(to + 4 * (32 * i + lane)), rows[i]);
#pragma unroll
    for (int i = 0; 32 * i < COLUMN_SCALES; ++i)
      if (32 * i + lane < COLUMN_SCALES) write(shared(to + 4 * (TILE_ROWS + 32 * i + lane)), columns[i]);
  }
};

// A consumer lane's part. A warpgroup reads it while its first wgmmas run, as later the wait would hold up the others.
struct FragmentScales {
  float rows[TILE_COLUMNS / WGMMA_COLUMNS][MMA_M][2];  // times the columns' scale, if they have only one
  u32 columns;

  DEVICE void read_from(u32 from, int first_row) {
    const int row = first_row + thread_index() / 32 % 4 * 16 + thread_index() % 32 / 4;
    columns = from + 4 * TILE_ROWS;
#pragma unroll
    for (int part = 0; part < TILE_COLUMNS / WGMMA_COLUMNS; ++part)
#pragma unroll
      for (int i = 0; i < 2 * MMA_M; ++i) {
        float& scale = rows[part][i / 2][i % 2] = read<float>(shared(from + 4 * (row + i / 2 * 64 + i % 2 * 8)));
        if (COLUMN_SPAN > 1) scale *= read<float>(shared(columns + 4 * part));
      }
  }

  // That of the tile's accumulator i; see epilogue.cuh for their layout.
  DEVICE float operator()(int m, int i) const {
    const float scale = rows[2 * i / WGMMA_COLUMNS][m][i / 2 % 2];
    if (COLUMN_SPAN > 1) return scale;
    return scale * read<Vec<float, 2>>(shared(columns + i / 4 * 32 + thread_index() % 4 * 8))[i % 2];
  }
};
