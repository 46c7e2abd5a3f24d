// Addressing, loads and stores. Expects the integer types Index and Unsigned.
//
// A kernel names an element by a Point: an index along each of BATCH, ROW, COLUMN and K. Each tensor is a struct that
// codegen/access.py generates, with:
//   Type, ALONG, RUN, VECTOR           the element type, and how it vectorizes; see `each_piece`
//   origin, batch, row, column, k      Places that add up to the element's, so a kernel can hoist the invariant ones
//   step                               the Place of one step along ALONG
//   contains, address                  the bounds check and the address of a Place
//   counted                            only for a constant of consecutive integers: the element at a Place

#include "convert.cuh"
#include "functions.cuh"
#include "monoids.cuh"

struct Params;

// A size that is known only at launch, with the constants that turn a division by it into a multiplication.
struct Extent {
  Index value;
  u32 multiplier, shift;
  DEVICE operator Index() const { return value; }
};

DEVICE Index quotient(Index i, Index constant) { return Unsigned(i) / Unsigned(constant); }
DEVICE Index quotient(Index i, const Extent& extent) {
  if constexpr (sizeof(Index) == 8) return quotient(i, extent.value);
  else return (multiply_high(i, extent.multiplier) + u32(i)) >> extent.shift;
}

// Divmod: returns i % extent, and leaves i / extent in i.
template <class Size> DEVICE Index take(Index& i, Size extent) {
  const Index whole = i;
  i = quotient(whole, extent);
  return whole - i * extent;
}

DEVICE bool within(Index position, Index limit) { return Unsigned(position) < Unsigned(limit); }

// How an epilogue accesses a tensor; see gemm/epilogue.cuh.
enum Kind { DIRECT, PER_COLUMN, PER_ROW, STAGED, HOISTED, POOLED };
enum Side { BATCH, ROW, COLUMN, K };
using Point = Vec<Index, 4>;  // by Side

// An offset in elements, and the position along each axis that needs a bounds check.
template <int AXES> struct Place {
  Index offset;
  Index position[AXES ? AXES : 1];

  DEVICE Place plus(const Place& other, int times = 1) const {
    Place sum{offset + other.offset * times};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) sum.position[axis] = position[axis] + other.position[axis] * times;
    return sum;
  }
};

template <class T, Side SIDE> DEVICE auto move(const Params& p, Index i) {
  if constexpr (SIDE == BATCH) return T::batch(p, i);
  else if constexpr (SIDE == ROW) return T::row(p, i);
  else if constexpr (SIDE == COLUMN) return T::column(p, i);
  else return T::k(p, i);
}

template <class T> DEVICE auto locate(const Params& p, const Point& at) {
  const auto outer = T::origin(p).plus(T::batch(p, at[BATCH])).plus(T::row(p, at[ROW]));
  return outer.plus(T::column(p, at[COLUMN])).plus(T::k(p, at[K]));
}

// Visits N elements along the side T::ALONG. Each T::RUN of them step evenly, and each T::VECTOR are one access.
template <class T, int N, class Visit> DEVICE void each_piece(const Params& p, Point at, Visit visit) {
  constexpr int RUN = smaller(N, T::RUN), VECTOR = smaller(N, T::VECTOR);
#pragma unroll
  for (int run = 0; run < N; run += RUN, at[T::ALONG] += RUN) {
    const auto start = locate<T>(p, at);
#pragma unroll
    for (int i = 0; i < RUN; i += VECTOR) {
      const auto place = start.plus(T::step(p), i);
      visit((run + i) / VECTOR, T::address(p, place), T::contains(p, place));
    }
  }
}

template <class T, int N> using Pieces = Vec<Vec<typename T::Type, smaller(N, T::VECTOR)>, N / smaller(N, T::VECTOR)>;

// Reinterprets bits as elements, keeping the compiler from unpacking narrow ones into a register each before their use.
template <class Type, int BYTES> DEVICE auto kept_packed(Bits<BYTES>& bits) {
  if constexpr (BYTES >= 4 && sizeof(Type) < 4)
#pragma unroll
    for (u32& word : bits.words) word = opaque(word);
  auto elements = reinterpret<Vec<Type, BYTES / sizeof(Type)>>(bits);
  if constexpr (BYTES >= 4 && same<Type, bf16>)  // Seen as a shift, the high half widens in one instruction, not two.
#pragma unroll
    for (int i = 0; i < BYTES / 2; ++i) elements[i].bits = u16(bits.words[i / 2] >> i % 2 * 16);
  return elements;
}

// One predicated vector load, which gives zeros if it is not wanted.
template <class Type, int N> DEVICE auto read_if(const void* address, bool is_wanted) {
  Bits<sizeof(Type) * N> bits{};
  if (is_wanted) bits = read<decltype(bits)>(address);
  return kept_packed<Type>(bits);
}

// The elements of a constant that counts, such as the classes that a label is compared with, follow from their offsets.
template <class T, int N> DEVICE auto counted(const Params& p, Point at, bool is_wanted) {
  constexpr int RUN = smaller(N, T::RUN);
  Vec<typename T::Type, N> values;
#pragma unroll
  for (int run = 0; run < N; run += RUN, at[T::ALONG] += RUN) {
    const auto start = locate<T>(p, at);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const auto place = start.plus(T::step(p), i);
      values[run + i] = is_wanted && T::contains(p, place) ? T::counted(p, place) : 0;
    }
  }
  return values;
}

// Loads N elements along T::ALONG. Those outside the tensor read as zero.
template <class T, int N> DEVICE auto load(const Params& p, const Point& at, bool is_wanted = true) {
  if constexpr (requires { &T::counted; }) {
    return counted<T, N>(p, at, is_wanted);
  } else {
    Pieces<T, N> pieces;
    each_piece<T, N>(p, at, [&](int piece, const void* address, bool is_inside) {
      pieces[piece] = read_if<typename T::Type, smaller(N, T::VECTOR)>(address, is_wanted && is_inside);
    });
    return reinterpret<Vec<typename T::Type, N>>(pieces);
  }
}

// Loads one whole vector of a tensor that is streamed: the kernel reads each element once, and knows its bounds.
template <class T> DEVICE auto load_once(const Params& p, const Point& at, bool is_wanted) {
  static_assert(T::VECTOR * sizeof(typename T::Type) == 16);
  Bits<16> bits{};
  if (is_wanted) bits = read_once(T::address(p, locate<T>(p, at)));
  return kept_packed<typename T::Type>(bits);
}

template <class T, int N>
DEVICE void store(const Params& p, const Point& at, const Vec<typename T::Type, N>& values, bool is_wanted = true) {
  const auto pieces = reinterpret<Pieces<T, N>>(values);
  each_piece<T, N>(p, at, [&](int piece, void* address, bool is_inside) {
    if (is_wanted && is_inside) write(address, pieces[piece]);
  });
}

// The simplest site, which is where a fused function gets its operands and puts its results: global memory.
template <int N> struct Memory {
  static constexpr int WIDTH = N;
  const Params& p;
  Point at;
  bool is_wanted = true;

  template <class T> DEVICE auto get() const { return load<T, N>(p, at, is_wanted); }
  template <class T> DEVICE void put(const Vec<typename T::Type, N>& values) const { store<T>(p, at, values, is_wanted); }
};
