// Conversions between element types: to nearest even, saturating for integers and FP8. They match dtypes.cast.
#pragma once

DEVICE float infinity() { return reinterpret<float>(0x7F800000u); }

template <class T> DEVICE T lowest() {
  if constexpr (is_float<T>) return -infinity();
  else return same<T, u8> ? T(0) : T(~0ull << (8 * sizeof(T) - 1));
}

template <class T> DEVICE T highest() {
  if constexpr (is_float<T>) return infinity();
  else return ~lowest<T>();
}

DEVICE float widen(bf16 x) { return reinterpret<float>(u32(x.bits) << 16); }
DEVICE float widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
DEVICE float widen(e4m3 x) {
#ifdef HAS_FP8_CONVERSIONS
  return widen(f16{u16(widen_e4m3_pair(x.bits))});
#else
  const int size = x.bits & 0x7F;
  return 256 * widen(f16{u16((x.bits & 0x80) << 8 | (size == 0x7F ? 0x7FFF : size << 7))});
#endif
}
DEVICE float widen(e8m0 x) { return reinterpret<float>(x.bits << 23 | (u8(x.bits + 1) < 2) << 22); }

// An FP8 number is the leading bits of an f16 whose exponent has been shifted to the same bias.
template <int MANTISSA, int BIAS> DEVICE u8 to_fp8(float x, float largest) {
  const float size = minimum(fabs(x), largest);
  const u32 exponent = reinterpret<u32>(maximum(size, 2.f / (1 << BIAS))) & 0x7F800000;
  const float rounder = reinterpret<float>(exponent + ((23 - MANTISSA) << 23));
  f16 exact;
  narrow(add(add(size, rounder), -rounder) / (1 << (15 - BIAS)), exact);
  return x != x ? 0x7F : (reinterpret<u32>(x) >> 24 & 0x80) | exact.bits >> (10 - MANTISSA);
}
DEVICE void narrow(float x, e4m3& to) { to.bits = to_fp8<3, 7>(x, 448); }
DEVICE void narrow(float x, e5m2& to) { to.bits = to_fp8<2, 15>(x, 57344); }
#ifndef HAS_FP8_CONVERSIONS
DEVICE u16 narrow_pair(float low, float high, e4m3) { return to_fp8<3, 7>(low, 448) | to_fp8<3, 7>(high, 448) << 8; }
DEVICE u16 narrow_pair(float low, float high, e5m2) { return to_fp8<2, 15>(low, 57344) | to_fp8<2, 15>(high, 57344) << 8; }
#endif
DEVICE void narrow(float x, e8m0& to) {  // rounds the magnitude up
  const u32 size = reinterpret<u32>(x) & 0x7FFFFFFF;
  to.bits = x != x ? 255 : size <= 0x400000 ? 0 : smaller((size + 0x7FFFFF) >> 23, 254u);
}

template <class To, class From> DEVICE To cast(From x) {
  if constexpr (same<To, From>) {
    return x;
  } else if constexpr (is_narrow_float<From>) {
    return cast<To>(widen(x));
  } else if constexpr (is_narrow_float<To>) {
    To result;
    narrow(float(x), result);
    return result;
  } else if constexpr (same<From, bool> || same<To, bool> || is_float<To>) {
    return To(x);
  } else if constexpr (same<From, float> && !same<To, i64>) {
    return cast<To>(nearest_int(x));
  } else if constexpr (is_float<From>) {
    return cast<To>(x == x ? nearest_i64(x) : 0);
  } else {
    const To least = lowest<To>(), greatest = To(~least);
    return x < least ? least : x > greatest ? greatest : To(x);
  }
}

// Gives cast<float>(cast<bf16>(x)). A pair converts at four times the rate of one number, and its high half is that float.
template <class From> DEVICE float round_to_bf16(From x) {
  if constexpr (same<From, bf16>) return widen(x);
  else return reinterpret<float>(narrow_pair(0, cast<float>(x), bf16{}));
}

template <class To, class From, int N> DEVICE Vec<To, N> cast(const Vec<From, N>& from) {
  Vec<To, N> to;
#pragma unroll
  for (int i = 0; i < N; ++i) to[i] = cast<To>(from[i]);
  return to;
}

// The number in the low 4 bits, in a type that holds all such numbers.
template <class Format> DEVICE auto from_nibble(int bits) {
  if constexpr (same<Format, e2m1>) return e4m3{u8((bits & 8) << 4 | 0x4C4844403C383000ull >> 8 * (bits & 7))};
  else return same<Format, i4> ? (bits & 15 ^ 8) - 8 : bits & 15;
}

template <class Format, class From> DEVICE int to_nibble(From x) {
  if constexpr (same<Format, e2m1>) {
    const float size = minimum(fabs(x), 6.f);
    const float rounder = reinterpret<float>((reinterpret<u32>(maximum(size, 1.f)) & 0x7F800000) + (22 << 23));
    const u32 bits = reinterpret<u32>(multiply(add(add(size, rounder), -rounder), 0x1p-126f)) >> 22;
    return x != x ? 0 : (reinterpret<u32>(x) >> 28 & 8) | bits;
  } else {
    const int least = same<Format, i4> ? -8 : 0;
    return (x < least ? least : smaller<From>(x, least + 15)) & 15;
  }
}
