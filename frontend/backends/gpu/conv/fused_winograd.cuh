// Winograd's F(2x2, 3x3) in FLOAT. A thread block does 16 GEMMs, one for each point of a transformed tile: TILES tiles by
// FILTERS filters, in steps of CHANNELS channels.
//
//   Load      each thread loads one channel of one tile, and transforms it. cp.async brings the transformed filter.
//   Multiply  each half of a warp has one point, and each thread 8 tiles by 16 filters. The next step loads meanwhile.
//   Epilogue  the sums pass through shared memory, so that one thread has all the points of a tile, and transforms them.
//
// Expects THREADS, TILES, FILTERS, CHANNELS, SMEM_BYTES, IS_CHANNELS_LAST, and:
//   A                    the input, indexed by (tile, cell y, cell x, channel)
//   B                    the transformed filter, indexed by (point, 0, filter, channel)
//   epilogue(), X, W     the output, and the operands of plain_sum.cuh, indexed by (tile, output, filter, term)
//   Params::tiles, filters, channels and filter_blocks
#include "plain_sum.cuh"

constexpr u32 POINTS = 16, TILES_BYTES = POINTS * CHANNELS * TILES * 4, STAGE_BYTES = SMEM_BYTES / 2;
constexpr u32 SUMS_PITCH = TILES + 4;  // which avoids bank conflicts
static_assert(THREADS == 256 && TILES == 32 && FILTERS == 64 && CHANNELS == 8);
static_assert(STAGE_BYTES == TILES_BYTES + POINTS * CHANNELS * FILTERS * 4, "fused_winograd.py has another layout");

using Square = Vec<Vec<float, 4>, 4>;

// Offsets in a stage. If a warp stores several channels at once, they are swizzled into different banks.
DEVICE u32 tile_at(u32 point, u32 channel, u32 tile) {
  return ((point * CHANNELS + channel) * TILES + (tile ^ 4 * channel * IS_CHANNELS_LAST)) * 4;
}
DEVICE u32 filter_at(u32 point, u32 channel, u32 filter) {
  return TILES_BYTES + ((point * CHANNELS + channel) * FILTERS + filter) * 4;
}

// The sums of half of the filters take the place of the stages.
DEVICE char* sum_at(u32 point, u32 filter, u32 tile) { return shared(((point * FILTERS / 2 + filter) * SUMS_PITCH + tile) * 4); }

// Applies a transform to the rows of a square, and then to its columns.
template <int N, class Line> DEVICE Vec<Vec<float, N>, N> transformed(const Square& x, Line line) {
  const Vec<float, N> rows[]{line(x[0]), line(x[1]), line(x[2]), line(x[3])};
  Vec<Vec<float, N>, N> result;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const auto column = line(Vec<float, 4>{rows[0][j], rows[1][j], rows[2][j], rows[3][j]});
#pragma unroll
    for (int i = 0; i < N; ++i) result[i][j] = column[i];
  }
  return result;
}

// The tile that a thread loads and finishes, and which of every 8 channels. Neighbouring lanes are neighbours in memory.
DEVICE u32 own_tile() { return IS_CHANNELS_LAST ? u32(thread_index()) / CHANNELS : u32(thread_index()) % TILES; }
DEVICE u32 own_channel() { return IS_CHANNELS_LAST ? u32(thread_index()) % CHANNELS : u32(thread_index()) / TILES; }

struct Loader {
  const Params& p;
  const float *tile, *filter;  // in the first step
  u32 inside;  // a bit for each of the tile's cells
  bool has_filter;

  DEVICE Loader(const Params& p, Index first_tile, Index first_filter) : p(p), inside(0) {
    const u32 thread = thread_index();
    const Index place = first_tile + own_tile(), column = first_filter + thread % 16 * 4;
#pragma unroll
    for (int cell = 0; cell < POINTS; ++cell)
      inside |= u32(place < p.tiles && A::contains(p, locate<A>(p, {place, cell / 4, cell % 4, 0}))) << cell;
    tile = A::address(p, locate<A>(p, {place, 0, 0, Index(own_channel())}));
    filter = B::address(p, locate<B>(p, {Index(thread / 128), 0, column, Index(thread / 16 % CHANNELS)}));
    has_filter = column < p.filters;
  }

  DEVICE void copy_filter(Index channel, u32 stage) const {
    const u32 thread = thread_index(), row = thread / 16 % CHANNELS;
    const float* from = filter + B::k(p, channel).offset;
#pragma unroll
    for (int point = 0; point < POINTS; point += 2, from += B::batch(p, 2).offset)
      copy_async<16>(stage + filter_at(thread / 128 + point, row, thread % 16 * 4), from, has_filter && channel + row < p.channels);
    commit_copies();
  }

  DEVICE Square fetch(Index channel) const {
    const u32 wanted = channel + own_channel() < p.channels ? inside : 0;
    Square x;
#pragma unroll
    for (int cell = 0; cell < POINTS; ++cell) {
      const Index offset = A::k(p, channel).offset + A::row(p, cell / 4).offset + A::column(p, cell % 4).offset;
      x[cell / 4][cell % 4] = read_if<float, 1>(tile + offset, wanted >> cell & 1)[0];
    }
    return x;
  }

  DEVICE void deliver(const Square& x, u32 stage) const {
    const auto v = transformed<4>(x, [](auto d) { return Vec<float, 4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; });
#pragma unroll
    for (int point = 0; point < POINTS; ++point)
      write(shared(stage + tile_at(point, own_channel(), own_tile())), v[point / 4][point % 4]);
  }
};

// Runs the epilogue on half of the block's filters.
DEVICE void finish(const Params& p, Index first_tile, Index first_filter) {
#pragma unroll 1
  for (u32 filter = own_channel(); filter < FILTERS / 2; filter += CHANNELS) {
    Point at{first_tile + Index(own_tile()), 0, first_filter + Index(filter), 0};
    if (at[BATCH] >= p.tiles || at[COLUMN] >= p.filters) return;
    Square sums;
#pragma unroll
    for (int point = 0; point < POINTS; ++point) sums[point / 4][point % 4] = read<float>(sum_at(point, filter, own_tile() ^ 1));
    const auto y = transformed<2>(sums, [](auto m) { return Vec<float, 2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; });
#pragma unroll
    for (at[ROW] = 0; at[ROW] < 4; ++at[ROW]) {
      const float result = y[at[ROW] / 2][at[ROW] % 2];
      epilogue(Memory<1>{p, at}, is_finite(result) ? Vec<float, 1>{result} : plain_sum<float>(p, at));
    }
  }
}

KERNEL(THREADS, 1) {
  Index block = block_index();
  const Index first_filter = take(block, p.filter_blocks) * FILTERS, first_tile = block * TILES;
  const Loader loader(p, first_tile, first_filter);
  await_previous_kernel();
  loader.copy_filter(0, 0);
  const Square first = loader.fetch(0);
  Square next = loader.fetch(CHANNELS);
  loader.deliver(first, 0);

  // A thread has runs of 4 tiles and of 4 filters, 16 apart. Lanes that read the same run are neighbours, which halves
  // the cost of the read.
  const u32 thread = thread_index(), point = thread / 16, tile = thread / 2 % 4 * 4, filter = (thread % 2 + thread / 8 % 2 * 2) * 4;
  // Neighbouring tiles' sums change places. Otherwise each FMA would read its sum and its tile from one register bank.
  Vec<float, 4> acc[16][2]{};
  const bool is_late = shuffle(thread / 128, 0);  // of a scheduler's two warps, one multiplies while the other loads
  u32 stage = 0;
#pragma unroll 1
  for (Index channel = 0; channel < p.channels; channel += CHANNELS, stage = STAGE_BYTES - stage) {
    await_copies<0>(), sync_block();
#pragma unroll
    for (int k = 0; k < CHANNELS; ++k) {
      // Tiles are fetched two steps ahead. If they were used in the same step, the compiler would wait for them at once.
      const bool is_loading = (k == 0 && !is_late) || (k == CHANNELS / 2 && is_late);
      if (is_loading) loader.copy_filter(channel + CHANNELS, STAGE_BYTES - stage);
      if (is_loading) loader.deliver(next, STAGE_BYTES - stage), next = loader.fetch(channel + 2 * CHANNELS);
      Vec<float, 4> a[2], b[4];
#pragma unroll
      for (int run = 0; run < 2; ++run) a[run] = read<Vec<float, 4>>(shared(stage + tile_at(point, k, tile + 16 * run)));
#pragma unroll
      for (int run = 0; run < 4; ++run) b[run] = read<Vec<float, 4>>(shared(stage + filter_at(point, k, filter + 16 * run)));
#pragma unroll
      for (int j = 0; j < 16; ++j)
#pragma unroll
        for (int i = 0; i < 8; ++i) acc[j][i / 4][i % 4 ^ 1] += a[i / 4][i % 4] * b[j / 4][j % 4];
    }
  }

  await_copies<0>();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    sync_block();
#pragma unroll
    for (int j = 0; j < 8; ++j)
#pragma unroll
      for (int run = 0; run < 2; ++run) write(sum_at(point, filter + j / 4 * 16 + j % 4, tile + 16 * run), acc[8 * half + j][run]);
    sync_block();
    finish(p, first_tile, first_filter + half * FILTERS / 2);
  }
}
