// The host emulator's replacement for prelude.cuh. A block's threads are fibers, which switch only where they wait.
#pragma once

#define DEVICE inline
#define ENTRY(threads, blocks_per_sm) void kernel(const Params& p)
#define KERNEL ENTRY
#define memcpy __builtin_memcpy

#define read unchecked_read
#include "types.cuh"
#undef read

#define UNARY(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(ceil) UNARY(cos) UNARY(erf) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(log1p)
UNARY(atan) UNARY(rint) UNARY(sin) UNARY(sqrt) UNARY(tan) UNARY(tanh) BINARY(fmod) BINARY(pow)
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atanh) UNARY(cosh) UNARY(sinh) BINARY(atan2)
UNARY(exp2) UNARY(log2) UNARY(log10)
inline float sinpif(float x) { return __builtin_sin(3.141592653589793 * x); }
inline float cospif(float x) { return __builtin_cos(3.141592653589793 * x); }
inline void sincospi(double x, double* sine, double* cosine) { *sine = sin(3.141592653589793 * x), *cosine = cos(3.141592653589793 * x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }

// Threads

#ifdef COOPERATING_BLOCKS  // a cooperative grid runs as one cluster
#define CLUSTER_SIZE COOPERATING_BLOCKS
#elif !defined(CLUSTER_SIZE)
#define CLUSTER_SIZE 1
#endif
constexpr int MAX_THREADS = 512 * CLUSTER_SIZE, MAX_COPIES = 1024;
struct Copy { u32 to, bytes, group; const void* from; };
struct Thread { Copy copies[MAX_COPIES]; u32 issued, landed, groups; };
struct Barrier { int arrived, generation; };

inline struct State {
  int thread, threads, block, blocks, shared_bytes;  // `thread` counts through a cluster, whose first block is `block`
  bool has_progressed;
  const char* failure;
  const u64* input_ends;  // the end address of each input, terminated by 0
  Barrier cluster_barrier, block_barriers[CLUSTER_SIZE], warp_barriers[MAX_THREADS / 32];
  u32 exchange[MAX_THREADS][6];
  Thread each[MAX_THREADS];
  alignas(1024) char shared[CLUSTER_SIZE][256 * 1024];
} state;

void yield();  // see launch.cuh

inline int block_rank() { return state.thread / state.threads; }
inline int thread_index() { return state.thread % state.threads; }
inline int block_index() { return state.block + block_rank(); }
inline int block_count() { return state.blocks; }
inline void await_previous_kernel() {}
inline int atomic_add(int* to, int x) { return (*to += x) - x; }
inline void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }

inline void meet(Barrier& barrier, int threads) {
  const int generation = barrier.generation;
  state.has_progressed = true;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}
inline void sync_block() { meet(state.block_barriers[block_rank()], state.threads); }
inline void sync_cluster() { meet(state.cluster_barrier, CLUSTER_SIZE * state.threads); }
inline void sync_grid() { sync_cluster(); }
inline void join_cluster() { sync_cluster(); }
inline void sync_warp() { meet(state.warp_barriers[state.thread / 32], 32); }

// Shows each lane's words to the whole warp while `use` runs.
template <class Words, class Use> auto with_warp(const Words& own, Use use) {
  memcpy(state.exchange[state.thread], &own, sizeof(own));
  sync_warp();
  const auto result = use(&state.exchange[state.thread / 32 * 32], state.thread % 32);
  sync_warp();
  return result;
}
inline u32 shuffle(u32 value, int from) { return with_warp(value, [&](auto lanes, int) { return lanes[from][0]; }); }
inline u32 ballot(bool vote) {
  return with_warp(u32(vote), [](auto lanes, int) {
    u32 votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane][0] << lane;
    return votes;
  });
}

// Arithmetic

inline u32 opaque(u32 word) { return word; }
inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u32 pick_bytes(u32 low, u32 high, u32 digits) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32(u8((u64(high) << 32 | low) >> 8 * (digits >> 4 * i & 7))) << 8 * i;
  return word;
}
inline void write_once(void* address, const Bits<16>& bits) { write(address, bits); }
inline void write_if(void* address, const Bits<16>& bits, bool is_wanted) {
  if (is_wanted) write(address, bits);
}
inline int count_bits(u32 word) { return __builtin_popcount(word); }
inline int lowest_bit(u32 word) { return __builtin_ffs(word) - 1; }
inline float add(float a, float b) { return a + b; }
inline double add(double a, double b) { return a + b; }
inline float multiply(float a, float b) { return a * b; }
inline double multiply(double a, double b) { return a * b; }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
inline float rough_reciprocal(float x) { return 1 / x; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
inline float rough_exp2(float x) { return __builtin_exp2f(x); }
inline float rough_tanh(float x) { return tanh(x); }

inline float widen(f16 x) { return reinterpret<_Float16>(x); }
inline void narrow(float x, f16& to) { to = reinterpret<f16>(_Float16(x)); }
inline void narrow(float x, bf16& to) {
  const u32 bits = reinterpret<u32>(x);
  to.bits = x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
template <class T> u32 narrow_pair(float low, float high, T) {
  Vec<T, 2> pair;
  narrow(low, pair[0]), narrow(high, pair[1]);
  return reinterpret<u32>(pair);
}
template <class To, class From> To cast(From x);
template <class T> u32 fma_pair(u32 a, u32 b, u32 c, T) {
  const auto half = [](u32 word, int i) { return cast<float>(reinterpret<Vec<T, 2>>(word)[i]); };
  const auto fma = [&](int i) { return __builtin_fmaf(half(a, i), half(b, i), half(c, i)); };
  return narrow_pair(fma(0), fma(1), T{});
}
template <class T> u32 maximum_pair(u32 a, u32 b, T) {
  const auto half = [](u32 word, int i) { return cast<float>(reinterpret<Vec<T, 2>>(word)[i]); };
  return narrow_pair(maximum(half(a, 0), half(b, 0)), maximum(half(a, 1), half(b, 1)), T{});
}
inline i64 nearest_i64(double x) { return x >= 0x1p63 ? ~0ull >> 1 : x <= -0x1p63 ? 1ull << 63 : __builtin_llrint(x); }
inline int nearest_int(float x) { return x != x ? 0 : x >= 0x1p31 ? ~0u >> 1 : x <= -0x1p31 ? 1u << 31 : nearest_i64(x); }
inline u32 round_to_tf32(u32 bits) { return (bits & 0x7F800000) == 0x7F800000 ? bits : (bits + 0x1000) & ~0x1FFFu; }

// Reads are checked against the inputs' ends, as guard bands miss an overhanging vector whose last elements go unused.

inline void check_read(const void* address, int bytes) {
  for (const u64* end = state.input_ends; *end; ++end)
    if (u64(address) < *end && u64(address) + bytes > *end) state.failure = "it read past the end of an input";
}

template <class T> T read(const void* address) { return check_read(address, sizeof(T)), unchecked_read<T>(address); }
inline Bits<16> read_once(const void* address) { return read<Bits<16>>(address); }

// Shared memory. A cp.async lands only when it is awaited, so that a missing wait gives a wrong result.

inline char* shared(u32 offset) {
  if (offset >= state.shared_bytes) state.failure = "it went outside its shared memory", offset = 0;
  return state.shared[block_rank()] + offset;
}
inline u32 shared_address(u32 offset) { return offset; }

template <int BYTES, bool = false> void copy_async(u32 to, const void* from, bool is_valid) {
  Thread& self = state.each[state.thread];
  if (to % BYTES || (is_valid && u64(from) % BYTES)) state.failure = "a copy was misaligned";
  if (is_valid) check_read(from, BYTES);
  self.copies[self.issued++ % MAX_COPIES] = {to, BYTES, self.groups, is_valid ? from : nullptr};
}
inline void commit_copies() { ++state.each[state.thread].groups; }
template <int PENDING> void await_copies() {
  Thread& self = state.each[state.thread];
  for (; self.landed < self.issued && self.copies[self.landed % MAX_COPIES].group + PENDING < self.groups; ++self.landed) {
    const Copy& copy = self.copies[self.landed % MAX_COPIES];
    copy.from ? memcpy(shared(copy.to), copy.from, copy.bytes) : __builtin_memset(shared(copy.to), 0, copy.bytes);
  }
}

// Clusters

struct DsmemBarrier { u32 bytes, uses; };
inline void init_dsmem_barrier(u32 mbarrier) { write(shared(mbarrier), DsmemBarrier{}); }
inline void store_dsmem(u32 rank, u32 mbarrier, u32 offset, u32 word) {
  write(state.shared[rank] + offset, word);
  ((DsmemBarrier*)(state.shared[rank] + mbarrier))->bytes += 4, state.has_progressed = true;
}
inline void await_dsmem_barrier(u32 mbarrier, u32 earlier_uses, u32 bytes) {
  for (DsmemBarrier& own = *(DsmemBarrier*)shared(mbarrier); own.uses % 2 == earlier_uses % 2; yield())
    if (own.bytes == bytes) own = {0, own.uses + 1}, state.has_progressed = true;
  state.has_progressed = true;
}

// Tensor cores

template <bool TRANSPOSED> Vec<u32, 4> load_matrices(u32 line) {
  if (line % 16) state.failure = "a matrix was misaligned";
  return with_warp(line, [](auto lanes, int lane) {
    Vec<u16, 8> halves;
    for (int i = 0; i < 8; ++i) {
      const int row = lane / 4, column = lane % 4 * 2 + i % 2;
      halves[i] = read<u16>(shared(lanes[i / 2 * 8 + (TRANSPOSED ? column : row)][0] + 2 * (TRANSPOSED ? row : column)));
    }
    return reinterpret<Vec<u32, 4>>(halves);
  });
}

inline void store_matrices(u32 line, const Vec<u32, 4>& m) {
  with_warp(line, [&](auto lanes, int lane) {
    for (int i = 0; i < 4; ++i) write(shared(lanes[8 * i + lane / 4][0] + lane % 4 * 4), m[i]);
    return 0;
  });
}

template <class A, class B, class Accumulator> void mma(Accumulator* sum, const Vec<u32, 4>& a, u32 b0, u32 b1) {
  with_warp(Vec<u32, 6>{a[0], a[1], a[2], a[3], b0, b1}, [&](auto lanes, int lane) {
    for (int i = 0; i < 4; ++i)
      for (int word = 0; word < 8; ++word) {
        const A* x = (const A*)&lanes[lane / 4 * 4 + word % 4][i / 2 + word / 4 * 2];
        const B* y = (const B*)&lanes[(lane % 4 * 2 + i % 2) * 4 + word % 4][4 + word / 4];
        for (int k = 0; k < 4 / sizeof(A); ++k) sum[i] += cast<Accumulator>(x[k]) * cast<Accumulator>(y[k]);
      }
    return 0;
  });
}
