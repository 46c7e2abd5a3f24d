// The scales of one K tile of FP8 operands. A producer warp brings them to shared memory, and the consumers multiply the
// K tile's sums by them as they promote those.
//
// Expects from block_scales.py, if BLOCK_SCALED:
//   row_scale(), column_scale()    the scale of A's or B's element at a point
// and from wgmma_tiles.py SCALES_EACH_COLUMN. If not, all of one wgmma's columns share a scale, which joins those of the rows.
#pragma once

constexpr int SCALED_PARTS = SCALES_EACH_COLUMN ? 1 : TILE_COLUMNS / WGMMA_COLUMNS;
using RowScales = Vec<float, SCALED_PARTS>;
constexpr u32 COLUMN_SCALES = TILE_ROWS * sizeof(RowScales);  // their offset in a stage
constexpr u32 SCALES_PITCH = BLOCK_SCALED * (COLUMN_SCALES + SCALES_EACH_COLUMN * TILE_COLUMNS * sizeof(float));

// A producer lane's part. Rows and columns beyond the last repeat that.
struct LoadedScales {
  static constexpr int COLUMNS = SCALES_EACH_COLUMN ? ceil_div(TILE_COLUMNS, 32) : SCALED_PARTS;
  float rows[TILE_ROWS / 32], columns[COLUMNS];

  DEVICE void fetch(const auto& p, const Point& origin, int lane) {
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 32; ++i)
      rows[i] = row_scale(p, Point{origin[BATCH], smaller<Index>(origin[ROW] + 32 * i + lane, p.rows - 1), 0, origin[K]});
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      const Index column = origin[COLUMN] + (SCALES_EACH_COLUMN ? 32 * i + lane : i * WGMMA_COLUMNS);
      columns[i] = column_scale(p, Point{origin[BATCH], 0, smaller<Index>(column, p.columns - 1), origin[K]});
    }
  }

  DEVICE void store(u32 to, int lane) const {
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 32; ++i) {
      RowScales scales;
#pragma unroll
      for (int part = 0; part < SCALED_PARTS; ++part) scales[part] = SCALES_EACH_COLUMN ? rows[i] : rows[i] * columns[part];
      write(shared(to + (32 * i + lane) * sizeof(RowScales)), scales);
    }
#pragma unroll
    for (int i = 0; SCALES_EACH_COLUMN && i < COLUMNS; ++i)
      if (32 * i + lane < TILE_COLUMNS) write(shared(to + COLUMN_SCALES + 4 * (32 * i + lane)), columns[i]);
  }
};

// A consumer lane's part.
struct FragmentScales {
  RowScales rows[MMA_M][2];
  u32 columns;

  DEVICE void read_from(u32 from, int first_row) {
    const int row = first_row + thread_index() / 32 % 4 * 16 + thread_index() % 32 / 4;
    columns = from + COLUMN_SCALES + thread_index() % 4 * 8;
#pragma unroll
    for (int i = 0; i < 2 * MMA_M; ++i)
      rows[i / 2][i % 2] = read<RowScales>(shared(from + (row + i / 2 * 64 + i % 2 * 8) * sizeof(RowScales)));
  }

  // That of the tile's accumulator i; see epilogue.cuh for their layout.
  DEVICE float operator()(int m, int i) const {
    if constexpr (SCALES_EACH_COLUMN) return rows[m][i / 2 % 2][0] * read<Vec<float, 2>>(shared(columns + i / 4 * 32))[i % 2];
    else return rows[m][i / 2 % 2][2 * i / WGMMA_COLUMNS];
  }
};
