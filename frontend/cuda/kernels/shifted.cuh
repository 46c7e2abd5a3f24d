// Whole vectors from rows that start anywhere. A sweep begins at the aligned address before its row, so its first and
// last vectors hang over the ends. Loads read all of an aligned 16 bytes if any of them belong to the row.
#pragma once

// For a tensor whose rows do not start IN_PHASE with the sweep: reads one more aligned vector, and moves the bytes into place.
template <class T, int N> DEVICE auto load_skewed(const Params& p, const Point& at, Index depth, bool is_wanted) {
  constexpr int SIZE = sizeof(typename T::Type), PER_PIECE = 16 / SIZE, PIECES = ceil_div(N, PER_PIECE) + 1;
  const auto* address = T::address(p, locate<T>(p, at));
  const int skew = u64(address) % 16 / SIZE;
  Vec<Bits<16>, PIECES> pieces{};
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    const int first = piece * PER_PIECE - skew;
    const bool touches_row = within(at[DEPTH] + first + PER_PIECE - 1, depth + PER_PIECE - 1);
    if (is_wanted && touches_row) pieces[piece] = read<Bits<16>>(address + first);
  }
  auto words = reinterpret<Vec<u32, 4 * PIECES>>(pieces);
#pragma unroll
  for (int step = 2; step; --step)
#pragma unroll
    for (int i = 0; i + step < 4 * PIECES; ++i) words[i] = skew * SIZE & 4 * step ? words[i + step] : words[i];
#pragma unroll
  for (int i = 0; i + 1 < 4 * PIECES; ++i) words[i] = (u64(words[i + 1]) << 32 | words[i]) >> skew * SIZE % 4 * 8;
  Vec<typename T::Type, N> values;
  memcpy(&values, &words, sizeof(values));
  return values;
}

template <class T, int N>
DEVICE void store_clipped(const Params& p, const Point& at, Index depth, const Vec<typename T::Type, N>& values) {
  auto* address = T::address(p, locate<T>(p, at));
  if (at[DEPTH] >= 0 && at[DEPTH] + N <= depth) return write(address, values);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (within(at[DEPTH] + i, depth)) write(address + i, values[i]);
}
