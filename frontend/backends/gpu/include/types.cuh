// The element types, and small tools that need nothing from the hardware.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Narrow floats are storage types; their arithmetic is in float.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e8m0 { u8 bits; };
// The types of 4 bits only name a format; their memory is u8.
struct i4;
struct u4;
struct e2m1;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;
template <class T>
constexpr bool is_narrow_float = same<T, f16> || same<T, bf16> || same<T, e4m3> || same<T, e5m2> || same<T, e8m0>;

template <class T, int N> struct Vec {
  T items[N];
  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

// Raw bits, aligned so that one instruction loads or stores them.
template <int BYTES> struct alignas(BYTES) Bits { u32 words[BYTES / 4]; };
template <> struct Bits<2> { u16 word; };
template <> struct Bits<1> { u8 word; };

template <class To, class From> DEVICE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T> DEVICE T read(const void* address) {
  const Bits<sizeof(T)> bits = *static_cast<const Bits<sizeof(T)>*>(address);
  return reinterpret<T>(bits);
}

template <class T> DEVICE void write(void* address, const T& value) {
  *static_cast<Bits<sizeof(T)>*>(address) = reinterpret<Bits<sizeof(T)>>(value);
}

template <class T> DEVICE constexpr T smaller(T a, T b) { return b < a ? b : a; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct alignas(64) TensorMap { u64 opaque[16]; };
