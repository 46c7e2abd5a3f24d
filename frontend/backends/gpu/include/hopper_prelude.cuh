// Wrappers for the PTX instructions of sm_90a: setmaxnreg, mbarrier, TMA and wgmma. Shared memory is addressed by its
// offset. The tests swap this file for a twin that runs on the host.
//
// Expects these macros, which tensor_cores.py defines:
//   ACCUMULATOR_REGISTER(x)    the asm operand for one accumulator
//   WGMMA_INSTRUCTION          optional: the text of the kernel's wgmma with both operands in shared memory
//   WGMMA_ACCUMULATORS(acc)    the asm operands for all its accumulators
//   SECOND_WGMMA_...           optional: the same two for a wgmma of another shape or other majors
//   WGMMAS_FROM_REGISTERS      optional: a wgmma with A in registers, for each N that the kernel uses
#pragma once

template <int REGISTERS> DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Named barriers. So many threads in all either wait at one or only arrive.

DEVICE void named_barrier_wait(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// mbarriers

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// Arrives on the mbarrier of that block of the cluster.
DEVICE void mbarrier_arrive_at(u32 rank, u32 barrier) {
  asm volatile("{.reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
               ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}
DEVICE void mbarrier_arrive_expect_tx(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  for (u32 is_done = 0; !is_done;)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(is_done) : "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// As prelude.cuh's for a word: it stores into that block of the cluster, and counts the bytes on its mbarrier.
DEVICE void store_dsmem(u32 rank, u32 barrier, u32 to, const Bits<16>& bits) {
  asm volatile("{.reg .u32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [a], {%3, %4, %5, %6}, [b];}"
               ::"r"(shared_address(to)), "r"(shared_address(barrier)), "r"(rank),
               "r"(bits.words[0]), "r"(bits.words[1]), "r"(bits.words[2]), "r"(bits.words[3]) : "memory");
}

// TMA. Coordinates run from the innermost axis outwards. A load counts its bytes on an mbarrier.

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#define COPY(rank, mode, coordinates, ...)                                                                     \
  if constexpr (RANK == rank)                                                                                  \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global" mode ".mbarrier::complete_tx::bytes"   \
               " [%0], [%1, " coordinates ";"                                                                  \
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), __VA_ARGS__ : "memory")

template <int RANK> DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, const Vec<int, RANK>& at) {
  COPY(2, "", "{%3, %4}], [%2]", "r"(at[0]), "r"(at[1]));
  COPY(3, "", "{%3, %4, %5}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  COPY(4, "", "{%3, %4, %5, %6}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  COPY(5, "", "{%3, %4, %5, %6, %7}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

// Loads a box that nothing will read again, and so is the first to leave L2.
DEVICE void tma_load_once(u32 to, const TensorMap& map, u32 barrier, const Vec<int, 4>& at) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], policy;}"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]),
               "r"(at[3]) : "memory");
}

// Loads consecutive pixels, across image rows and images, each offset by one filter tap.
template <int RANK>
DEVICE void tma_load_im2col(u32 to, const TensorMap& map, u32 barrier, const Vec<int, RANK>& at,
                            const Vec<u16, RANK - 2>& tap) {
  COPY(3, ".im2col", "{%3, %4, %5}], [%2], {%6}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(tap[0]));
  COPY(4, ".im2col", "{%3, %4, %5, %6}], [%2], {%7, %8}",
       "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(tap[0]), "h"(tap[1]));
  COPY(5, ".im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}",
       "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2]));
}

#undef COPY

#define MULTICAST(rank, mode, coordinates, ...)                                                               \
  if constexpr (RANK == rank)                                                                                 \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global" mode ".mbarrier::complete_tx::bytes"  \
               ".multicast::cluster [%0], [%1, " coordinates ", %3;"                                          \
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "h"(mask), __VA_ARGS__ : "memory")

// These load a box into each of the cluster's blocks in `mask`, at the same offset, and count it on each one's mbarrier.
template <int RANK> DEVICE void tma_multicast(u32 to, const TensorMap& map, u32 barrier, u16 mask, const Vec<int, RANK>& at) {
  MULTICAST(2, "", "{%4, %5}], [%2]", "r"(at[0]), "r"(at[1]));
  MULTICAST(3, "", "{%4, %5, %6}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  MULTICAST(4, "", "{%4, %5, %6, %7}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  MULTICAST(5, "", "{%4, %5, %6, %7, %8}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

template <int RANK>
DEVICE void tma_multicast_im2col(u32 to, const TensorMap& map, u32 barrier, u16 mask, const Vec<int, RANK>& at,
                                 const Vec<u16, RANK - 2>& tap) {
  MULTICAST(3, ".im2col", "{%4, %5, %6}], [%2], {%7}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(tap[0]));
  MULTICAST(4, ".im2col", "{%4, %5, %6, %7}], [%2], {%8, %9}",
            "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(tap[0]), "h"(tap[1]));
  MULTICAST(5, ".im2col", "{%4, %5, %6, %7, %8}], [%2], {%9, %10, %11}",
            "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2]));
}

#undef MULTICAST

#define PREFETCH_BOX(rank, coordinates, ...) \
  if constexpr (RANK == rank)                \
  asm volatile("cp.async.bulk.prefetch.tensor." #rank "d.L2.global [%0, {" coordinates "}];" ::"l"(&map), __VA_ARGS__)

template <int RANK> DEVICE void tma_prefetch(const TensorMap& map, const Vec<int, RANK>& at) {
  PREFETCH_BOX(2, "%1, %2", "r"(at[0]), "r"(at[1]));
  PREFETCH_BOX(3, "%1, %2, %3", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  PREFETCH_BOX(4, "%1, %2, %3, %4", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  PREFETCH_BOX(5, "%1, %2, %3, %4, %5", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

#undef PREFETCH_BOX

#define PREFETCH_PIXELS(rank, coordinates, ...) \
  if constexpr (RANK == rank)                   \
  asm volatile("cp.async.bulk.prefetch.tensor." #rank "d.L2.global.im2col [%0, " coordinates ";" ::"l"(&map), __VA_ARGS__)

template <int RANK> DEVICE void tma_prefetch_im2col(const TensorMap& map, const Vec<int, RANK>& at, const Vec<u16, RANK - 2>& tap) {
  PREFETCH_PIXELS(3, "{%1, %2, %3}], {%4}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(tap[0]));
  PREFETCH_PIXELS(4, "{%1, %2, %3, %4}], {%5, %6}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(tap[0]), "h"(tap[1]));
  PREFETCH_PIXELS(5, "{%1, %2, %3, %4, %5}], {%6, %7, %8}",
                  "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2]));
}

#undef PREFETCH_PIXELS

// Bulk copies of contiguous bytes. Each store is a group of its own.

DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
DEVICE void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}
DEVICE void bulk_add(float* to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}
// These wait until this thread's stores have read their sources, and until they are complete.
DEVICE void await_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void await_bulk_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// A flag in global memory, which orders the bulk copies of different blocks.

DEVICE void store_release(int* flag, int value) {
  asm volatile("fence.proxy.async.global; st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
// A whole warp waits together.
DEVICE void await_value(const int* flag, int value) {
  int seen;
  do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  while (ballot(seen != value));
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// wgmma

// NVRTC 12's ptxas serializes a loop's wgmmas (warning C7515) if their accumulators enter it uninitialized, although the
// first wgmma overwrites them. Newer versions do not, and are spared the instructions that zero them.
constexpr bool MUST_INITIALIZE_ACCUMULATORS = __CUDACC_VER_MAJOR__ < 13;

// Makes this thread's writes to shared memory, by stores or cp.async, visible to later wgmmas and TMA.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving an access to an accumulator across a wgmma_fence or wgmma_wait.
template <class Accumulator> DEVICE void fence_operand(Accumulator& acc) {
  asm volatile("" : ACCUMULATOR_REGISTER(acc)::"memory");
}

#ifdef WGMMA_INSTRUCTION
// Starts acc = A B, or acc += A B, for 64 rows, 2 * N columns and 32 bytes of K. a and b are matrix descriptors.
template <class A, class B, class Accumulator, int N>
DEVICE void wgmma(Accumulator (&acc)[N], u64 a, u64 b, int accumulate) {
  asm volatile(WGMMA_INSTRUCTION : WGMMA_ACCUMULATORS(acc) : "l"(a), "l"(b), "r"(accumulate));
}
#endif

#ifdef SECOND_WGMMA_INSTRUCTION
template <class A, class B, int N> DEVICE void second_wgmma(float (&acc)[N], u64 a, u64 b, int accumulate) {
  asm volatile(SECOND_WGMMA_INSTRUCTION : SECOND_WGMMA_ACCUMULATORS(acc) : "l"(a), "l"(b), "r"(accumulate));
}
#endif

#ifdef WGMMAS_FROM_REGISTERS
// Starts acc += A B with A in registers, in the fragment layout of mma.sync.
template <class B, int N> DEVICE void wgmma_from_registers(float (&acc)[N], const Vec<u32, 4>& a, u64 b) {
  WGMMAS_FROM_REGISTERS
}
#endif
