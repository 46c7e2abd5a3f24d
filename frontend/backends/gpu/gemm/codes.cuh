// Decodes quantized weights to pairs of 16-bit floats, exactly, and computes on such pairs.

template <class Format> constexpr int BITS = same<Format, i4> || same<Format, u4> || same<Format, e2m1> ? 4 : 8;

constexpr u32 TWICE = 0x10001;  // times 16 bits, puts them in both halves of a word
template <class T> constexpr int MANTISSA = same<T, f16> ? 10 : 7;
template <class T> constexpr int BIAS = same<T, f16> ? 15 : 127;
template <class T> DEVICE constexpr u32 powers_of_two(int exponent) { return TWICE * (BIAS<T> + exponent << MANTISSA<T>); }

// Each operation rounds once. FLOAT has over twice the digits, so going through it would give the same.
template <class T> struct Pair {
  u32 bits;

  template <class From> static DEVICE Pair both(From x) {
    if constexpr (same<From, T>) return {TWICE * x.bits};
    else if constexpr (same<From, e8m0> && same<T, bf16>) return of_exponent(x.bits);
    else return {narrow_pair(cast<float>(x), cast<float>(x), T{})};
  }
  // The least e8m0 is subnormal in bf16, and the greatest is NaN, to which infinity turns when it is multiplied by 0.
  static DEVICE Pair of_exponent(u32 exponent) {
    const u32 power = maximum(exponent * (TWICE << 7), TWICE << 6);
    return {fma_pair(power, 0, power, bf16{})};
  }
  DEVICE float operator[](int i) const {
    if constexpr (same<T, bf16>) return reinterpret<float>(i ? bits & 0xFFFF0000 : bits << 16);
    else return widen(reinterpret<Vec<T, 2>>(bits)[i]);
  }
  DEVICE Pair operator+(Pair x) const { return {fma_pair(x.bits, powers_of_two<T>(0), bits, T{})}; }
  DEVICE Pair operator-(Pair x) const { return {fma_pair(x.bits, powers_of_two<T>(0) | TWICE << 15, bits, T{})}; }
  DEVICE Pair operator*(Pair x) const { return {fma_pair(bits, x.bits, TWICE << 15, T{})}; }
};

#ifndef HAS_FP8_CONVERSIONS
DEVICE u32 widen_e4m3_pair(u16 bytes) {
  const u32 both = pick_bytes(bytes, 0, 0x1404), sizes = both >> 1 & TWICE * 0x3F80;
  const u32 nans = sizes + TWICE * 0x80 & TWICE * 0x4000;  // Only the greatest size carries that far.
  return (Pair<f16>{both & TWICE * 0x8000 | sizes | nans} * Pair<f16>{powers_of_two<f16>(8)}).bits;
}
#endif

// A decoder leaves its last step to the caller, who may merge it with the next; see `Dequantization._decoding`.
//   Integers that fit the mantissa    come out less an offset: BASE plus the greatest code
//   e2m1                              comes out over 2 to the power of BIAS - 1
template <class Format, class T> struct Decoder {
  // Whether pair i of a word is code i of each half, rather than two neighbours.
  static constexpr bool IS_INTERLEAVED = !is_narrow_float<Format>;
  static constexpr bool FITS = BITS<Format> <= MANTISSA<T>, IS_SIGNED = same<Format, i4> || same<Format, i8>;
  static constexpr u32 MASK = (1 << BITS<Format>) - 1;
  // The last bit of BASE is worth 1. BIASED is the negated offset, and flipping a code's bits in it adds the code.
  static constexpr u32 BASE = powers_of_two<T>(MANTISSA<T>);
  static constexpr u32 BIASED = FITS ? BASE | TWICE * (0x8000 | MASK >> IS_SIGNED) : BASE;
  // Two codes of e2m1, so many nibbles APART, move their signs and their sizes together.
  static constexpr int APART = same<T, f16> ? 2 : 1;
  static constexpr u32 SIZE = TWICE * (7 << MANTISSA<T> - 1), SIZES = SIZE | SIZE >> 4 * APART;
  // An instruction has room for one constant, so these should stay in registers. That takes a zero that ptxas cannot see.
  const u32 biased, sizes;
  DEVICE explicit Decoder(u32 zero) : biased(opaque(BIASED + zero)), sizes(opaque(SIZES + zero)) {}

  DEVICE Pair<T> pair(u32 word, int i) const {
    if constexpr (is_narrow_float<Format>) {
      static_assert(same<T, f16>);
      if constexpr (same<Format, e5m2>) return {pick_bytes(word, 0, i ? 0x3424 : 0x1404)};
      else return {widen_e4m3_pair(word >> 16 * i)};
    } else if constexpr (same<Format, e2m1>) {
      // The code's exponent becomes the low bits of T's, which makes its subnormal number one of T.
      const int upper = 4 * (i | APART), to_size = MANTISSA<T> - 1 - upper;
      const u32 both = (to_size < 0 ? word >> -to_size : word << to_size) & sizes | word << 12 - upper & ~sizes;
      return {both << upper - 4 * i & (SIZE | TWICE << 15)};
    } else if constexpr (FITS) {
      return {word >> BITS<Format> * i & TWICE * MASK ^ biased};
    } else {
      // A byte's top bit falls on the exponent of bf16, where it doubles the base: it adds 128 to it.
      const u32 bytes = word >> 8 * i;
      const Pair<T> low{bytes & TWICE * 127 | biased};
      if constexpr (same<Format, i8>) return low - Pair<T>{bytes & TWICE * 128 | biased};
      else return low - Pair<T>{(~bytes >> 7 & TWICE) * (BASE & 0xFFFF)};
    }
  }
};
