// The host's twin of hopper_prelude.cuh. TMA loads and wgmmas complete at once.
#pragma once

template <int REGISTERS> void setmaxnreg_dec() {}
template <int REGISTERS> void setmaxnreg_inc() {}

inline Barrier named_barriers[16];
inline void named_barrier_wait(int id, int threads) { meet(named_barriers[id], threads); }
inline void named_barrier_arrive(int id, int threads) {
  Barrier& barrier = named_barriers[id];
  state.has_progressed = true;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
}

struct Mbarrier { int bytes; u8 arrivals, pending, parity; };
inline Mbarrier& mbarrier_at(u32 barrier) { return *(Mbarrier*)shared(barrier); }

inline void update(u32 barrier, int arrivals, int bytes) {
  Mbarrier& b = mbarrier_at(barrier);
  b.pending -= arrivals, b.bytes += bytes, state.has_progressed = true;
  if (!b.pending && !b.bytes) b.pending = b.arrivals, b.parity ^= 1;
}
inline void mbarrier_init(u32 barrier, int arrivals) { mbarrier_at(barrier) = {0, u8(arrivals), u8(arrivals), 0}; }
inline void mbarrier_arrive(u32 barrier) { update(barrier, 1, 0); }
inline void mbarrier_arrive_expect_tx(u32 barrier, int bytes) { update(barrier, 1, bytes); }
inline void mbarrier_wait(u32 barrier, u32 parity) {
  while (mbarrier_at(barrier).parity == parity) yield();
  if (thread_index() >= 128) sync_warp();  // a consumer warp's lanes must stay together, as one arrives for all
}

inline u32 swizzled(u32 address, int swizzle_bytes) { return address ^ (address >> 7 & (swizzle_bytes / 16 - 1)) << 4; }

struct Map { const char* data; i64 strides[4]; int size, dims[5], length, rows, lower[3], upper[3], steps[3]; };

inline void prefetch_tensor_map(const TensorMap&) {}
template <int RANK> void tma_prefetch(const TensorMap&, const Vec<int, RANK>&) {}
template <int RANK> void tma_prefetch_im2col(const TensorMap&, const Vec<int, RANK>&, const Vec<u16, RANK - 2>&) {}

template <int RANK> void load_row(u32 to, const Map& map, const Vec<int, RANK>& at) {
  if (at[0] * map.size % 16) state.failure = "a box did not start on 16 bytes";
  for (int i = 0; i < map.length; ++i) {
    const char* from = map.data + i64(at[0] + i) * map.size;
    bool is_inside = within(at[0] + i, map.dims[0]);
    for (int axis = 1; axis < RANK; ++axis)
      is_inside &= within(at[axis], map.dims[axis]), from += at[axis] * map.strides[axis - 1];
    u32 bits = 0;
    if (is_inside) memcpy(&bits, from, map.size);
    if (map.size == 4) bits = round_to_tf32(bits);
    memcpy(shared(swizzled(to + i * map.size, map.length * map.size)), &bits, map.size);
  }
}

template <int RANK> void tma_load(u32 to, const TensorMap& opaque, u32 barrier, Vec<int, RANK> at) {
  const Map& map = (const Map&)opaque;
  for (int row = 0; row < map.rows; ++row, ++at[1]) load_row(to + row * map.length * map.size, map, at);
  update(barrier, 0, -map.rows * map.length * map.size);
}

inline void tma_load_once(u32 to, const TensorMap& map, u32 barrier, Vec<int, 4> at) { tma_load(to, map, barrier, at); }

// Runs an instruction on the shared memory of another block of the cluster.
inline void in_block(u32 rank, auto instruction) {
  const int own = state.thread;
  state.thread = rank * state.threads + thread_index(), instruction(), state.thread = own;
}
inline void mbarrier_arrive_at(u32 rank, u32 barrier) { in_block(rank, [&] { mbarrier_arrive(barrier); }); }
inline void store_dsmem(u32 rank, u32 barrier, u32 to, const Bits<16>& bits) {
  in_block(rank, [&] { write(shared(to), bits), update(barrier, 0, -16); });
}

template <int RANK>
void tma_load_im2col(u32 to, const TensorMap& opaque, u32 barrier, Vec<int, RANK> at, const Vec<u16, RANK - 2>& tap) {
  const Map& map = (const Map&)opaque;
  for (int axis = 0; axis < RANK - 2; ++axis)  // as the GPU does
    if (at[axis + 1] < map.lower[axis] || at[axis + 1] >= map.dims[axis + 1] + map.upper[axis]) __builtin_trap();
  for (int row = 0; row < map.rows; ++row) {
    Vec<int, RANK> shifted = at;
    for (int axis = 0; axis < RANK - 2; ++axis) shifted[axis + 1] += tap[axis];
    load_row(to + row * map.length * map.size, map, shifted);
    int axis = 0;
    for (; axis < RANK - 2 && (at[axis + 1] += map.steps[axis]) >= map.dims[axis + 1] + map.upper[axis]; ++axis)
      at[axis + 1] = map.lower[axis];
    if (axis == RANK - 2) ++at[RANK - 1];
  }
  update(barrier, 0, -map.rows * map.length * map.size);
}

template <class Load> void in_blocks(u16 mask, Load load) {
  for (int rank = 0; mask >> rank; ++rank)
    if (mask >> rank & 1) in_block(rank, load);
}
template <int RANK> void tma_multicast(u32 to, const TensorMap& map, u32 barrier, u16 mask, Vec<int, RANK> at) {
  in_blocks(mask, [&] { tma_load(to, map, barrier, at); });
}
template <int RANK>
void tma_multicast_im2col(u32 to, const TensorMap& map, u32 barrier, u16 mask, Vec<int, RANK> at, const Vec<u16, RANK - 2>& tap) {
  in_blocks(mask, [&] { tma_load_im2col(to, map, barrier, at, tap); });
}

inline void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  memcpy(shared(to), from, bytes), update(barrier, 0, -bytes);
}
inline void bulk_store(void* to, u32 from, u32 bytes) { memcpy(to, shared(from), bytes); }
inline void bulk_add(float* to, u32 from, u32 bytes) {
  for (u32 i = 0; i < bytes; i += 4) to[i / 4] += read<float>(shared(from + i));
}
inline void await_bulk_reads() {}
inline void await_bulk_stores() {}

inline void store_release(int* flag, int value) { *flag = value, state.has_progressed = true; }
inline void await_value(const int* flag, int value) {
  while (*flag != value) yield();
}

constexpr bool MUST_INITIALIZE_ACCUMULATORS = false;
inline void fence_proxy_async() {}
inline void wgmma_fence() {}
inline void wgmma_commit() { sync_warp(); }
template <int PENDING> void wgmma_wait() {}
template <class Accumulator> void fence_operand(Accumulator&) {}

template <class T, class Accumulator> void read_operand(Accumulator* to, u64 descriptor, int outer) {
  using Type = typename T::Type;
  const int start = (descriptor & 0x3FFF) << 4, swizzle = 256 >> (descriptor >> 62), length = swizzle / sizeof(Type);
  const int leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  for (int k = 0; k < 32 / sizeof(Type); ++k) {
    const int offset = T::MAJOR == K ? outer / 8 * stride + outer % 8 * swizzle + k * sizeof(Type)
                                        : outer / length * leading + k / 8 * stride + k % 8 * swizzle + outer % length * 2;
    to[k] = cast<Accumulator>(*(const Type*)shared(swizzled(start + offset, swizzle)));
  }
}

template <class B, class Accumulator, int N> void multiply_rows(Accumulator (&acc)[N], const Accumulator (&x)[2][32], u64 b, int accumulate) {
  const int lane = thread_index() % 32;
  Accumulator y[32];
  for (int j = 0; j < N / 2; ++j) {
    read_operand<B>(y, b, j / 2 * 8 + lane % 4 * 2 + j % 2);
    for (int half = 0; half < 2; ++half) {
      Accumulator& element = acc[j / 2 * 4 + half * 2 + j % 2];
      if (!accumulate) element = 0;
      for (int k = 0; k < 32 / sizeof(typename B::Type); ++k) element += x[half][k] * y[k];
    }
  }
}

template <class A, class B, class Accumulator, int N> void wgmma(Accumulator (&acc)[N], u64 a, u64 b, int accumulate) {
  Accumulator x[2][32];
  for (int half = 0; half < 2; ++half) read_operand<A>(x[half], a, thread_index() / 32 % 4 * 16 + thread_index() % 32 / 4 + 8 * half);
  multiply_rows<B>(acc, x, b, accumulate);
}

template <class A, class B, int N> void second_wgmma(float (&acc)[N], u64 a, u64 b, int accumulate) {
  wgmma<A, B>(acc, a, b, accumulate);
}

template <class B, int N> void wgmma_from_registers(float (&acc)[N], const Vec<u32, 4>& a, u64 b) {
  float x[2][32];
  with_warp(a, [&](auto lanes, int lane) {
    constexpr int IN_WORD = 4 / sizeof(typename B::Type);
    for (int half = 0; half < 2; ++half)
      for (int word = 0; word < 8; ++word)
        for (int k = 0; k < IN_WORD; ++k)
          x[half][word * IN_WORD + k] =
              cast<float>(((const typename B::Type*)&lanes[lane / 4 * 4 + word % 4][half + word / 4 * 2])[k]);
    return 0;
  });
  multiply_rows<B>(acc, x, b, true);
}
