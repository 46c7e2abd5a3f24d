// Wrappers for the intrinsics and PTX that kernels use on every architecture. The host emulator replaces this file.
//
// Expects KERNEL_NAME; CLUSTER_SIZE for a kernel with clusters; and MMA_INSTRUCTION and ACCUMULATOR_REGISTER for `mma`.
// With MEMBERS, so many launches share one: each row of the grid has its own Params.
#pragma once

#define DEVICE __device__ __forceinline__
#ifdef CLUSTER_SIZE
#define CLUSTERS __cluster_dims__(CLUSTER_SIZE, 1, 1)
#else
#define CLUSTERS
#endif
#ifdef MEMBERS
#define ENTRY(threads, blocks_per_sm)                                      \
  struct Members { Params each[MEMBERS]; };                                \
  DEVICE void run_member(const Params& p);                                 \
  extern "C" __global__ CLUSTERS __launch_bounds__(threads, blocks_per_sm) \
  void KERNEL_NAME(const __grid_constant__ Members members) {              \
    run_member(members.each[blockIdx.y]);                                  \
  }                                                                        \
  DEVICE void run_member(const Params& p)
#else
#define ENTRY(threads, blocks_per_sm)                                      \
  extern "C" __global__ CLUSTERS __launch_bounds__(threads, blocks_per_sm) \
  void KERNEL_NAME(const __grid_constant__ Params p)
#endif
#define KERNEL ENTRY  // unless variants.cuh redefines it

#include "types.cuh"

// Threads

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }

// With programmatic dependent launch, a kernel starts while the previous one still runs. It must call this before it
// touches global memory.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// A grid-wide barrier. It needs a cooperative launch, for which the driver supplies a counter: the second word at the
// address in envreg1 and envreg2 (see driver_abi.h in CUDA's cooperative groups). One round of arrivals flips its top bit.
DEVICE void sync_grid() {
  sync_block();
  if (thread_index() == 0) {
    u64 words;
    u32 arrived, now, share = block_index() ? 1 : (1u << 31) + 1 - block_count();
    asm("{.reg .u32 low, high; mov.u32 low, %%envreg2; mov.u32 high, %%envreg1; mov.b64 %0, {low, high};}" : "=l"(words));
    asm volatile("atom.release.gpu.add.u32 %0, [%1 + 4], %2;" : "=r"(arrived) : "l"(words), "r"(share) : "memory");
    do asm volatile("ld.acquire.gpu.u32 %0, [%1 + 4];" : "=r"(now) : "l"(words) : "memory");
    while (now >> 31 == arrived >> 31);
  }
  sync_block();
}

DEVICE int atomic_add(int* to, int x) { return atomicAdd(to, x); }
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Reads global memory that nothing will read again. It bypasses L1, and is the first to leave L2.
DEVICE Bits<16> read_once(const void* address) {
  Bits<16> bits;
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], policy;}"
               : "=r"(bits.words[0]), "=r"(bits.words[1]), "=r"(bits.words[2]), "=r"(bits.words[3]) : "l"(address));
  return bits;
}

// Writes global memory that is the first to leave L2.
DEVICE void write_once(void* address, const Bits<16>& bits) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(address), "r"(bits.words[0]), "r"(bits.words[1]), "r"(bits.words[2]), "r"(bits.words[3]));
}

// A predicated store to global memory. Under an `if`, the compiler would sink the loads of its data into a branch each,
// and wait for them one by one.
DEVICE void write_if(void* address, const Bits<16>& bits, bool is_wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(address),
               "r"(bits.words[0]), "r"(bits.words[1]), "r"(bits.words[2]), "r"(bits.words[3]), "r"(u32(is_wanted)) : "memory");
}

// Arithmetic

// An optimization barrier: the compiler can neither split the word nor reuse values derived from its source.
DEVICE u32 opaque(u32 word) {
  asm volatile("" : "+r"(word));
  return word;
}

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE u32 pick_bytes(u32 low, u32 high, u32 digits) { return __byte_perm(low, high, digits); }
DEVICE int count_bits(u32 word) { return __popc(word); }
DEVICE int lowest_bit(u32 word) { return __ffs(word) - 1; }

// Sums and products that are never contracted into an FMA, which would skip the rounding of the tensor between them.
DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE double add(double a, double b) { return __dadd_rn(a, b); }
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }

// An FMA that stays one. The compiler splits a * b + c if any other branch needs the same product.
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float rough_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE void narrow(float x, f16& to) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
DEVICE void narrow(float x, bf16& to) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
DEVICE u32 narrow_pair(float low, float high, f16) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
DEVICE u32 narrow_pair(float low, float high, bf16) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
DEVICE u32 fma_pair(u32 a, u32 b, u32 c, f16) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 fma_pair(u32 a, u32 b, u32 c, bf16) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
DEVICE u32 maximum_pair(u32 a, u32 b, f16) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 maximum_pair(u32 a, u32 b, bf16) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#if __CUDA_ARCH__ >= 890
#define HAS_FP8_CONVERSIONS
DEVICE u32 widen_e4m3_pair(u16 bytes) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
  return halves;
}
DEVICE u16 narrow_pair(float low, float high, e4m3) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}
DEVICE u16 narrow_pair(float low, float high, e5m2) {
  u16 bytes;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}
#endif
DEVICE int nearest_int(float x) { return __float2int_rn(x); }
DEVICE i64 nearest_i64(double x) { return __double2ll_rn(x); }
DEVICE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Shared memory, addressed by byte offset

extern __shared__ __align__(1024) char shared_memory[];
DEVICE char* shared(u32 offset) { return shared_memory + offset; }
DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

// cp.async from global to shared memory. An invalid source fills with zeros. It takes no L2 cache hint,
// for which the ptxas of CUDA 13 can emit an illegal instruction. A warp's copy that IS_SCATTERED over shared memory
// goes through L1, or else each lane would be a request to L2.
template <int BYTES, bool IS_SCATTERED = false> DEVICE void copy_async(u32 to, const void* from, bool is_valid) {
  if constexpr (BYTES == 16 && !IS_SCATTERED) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(is_valid ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(is_valid ? BYTES : 0) : "memory");
  }
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Clusters, on sm_90 and newer

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// A relaxed cluster barrier. A block must have started, and initialized its mbarriers, before others store to it.
DEVICE void join_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Distributed shared memory (DSMEM). An mbarrier counts the bytes that st.async delivers to a block; unlike the cluster
// barrier, it needs no global fence.
DEVICE void init_dsmem_barrier(u32 mbarrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(mbarrier)) : "memory");
}
DEVICE void store_dsmem(u32 rank, u32 mbarrier, u32 offset, u32 word) {
  asm volatile("{.reg .u32 a, b; mapa.shared::cluster.u32 a, %1, %3; mapa.shared::cluster.u32 b, %2, %3;"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [a], %0, [b];}"
               ::"r"(word), "r"(shared_address(offset)), "r"(shared_address(mbarrier)), "r"(rank) : "memory");
}
DEVICE void await_dsmem_barrier(u32 mbarrier, u32 earlier_uses, u32 bytes) {
  if (thread_index() == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes) : "memory");
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(shared_address(mbarrier)), "r"(earlier_uses % 2) : "memory");
}

// Tensor cores

// ldmatrix of four matrices, each 8 rows of 16 bytes. Each lane gives one row's offset, and gets 4 bytes of each matrix.
template <bool TRANSPOSED> DEVICE Vec<u32, 4> load_matrices(u32 line) {
  Vec<u32, 4> m;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(line)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(line)) : "memory");
  }
  return m;
}

// stmatrix, the inverse of `load_matrices`. Shuffles stand in for it before sm_90.
DEVICE void store_matrices(u32 line, const Vec<u32, 4>& m) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(line)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
#else
  const int lane = thread_index() % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) write(shared(shuffle(line, 8 * i + lane / 4) + lane % 4 * 4), m[i]);
#endif
}

#ifdef MMA_INSTRUCTION
// One mma.sync: accumulates a 16x8 product whose K is 32 bytes.
template <class A, class B, class Accumulator> DEVICE void mma(Accumulator* sum, const Vec<u32, 4>& a, u32 b0, u32 b1) {
  asm(MMA_INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : ACCUMULATOR_REGISTER(sum[0]), ACCUMULATOR_REGISTER(sum[1]), ACCUMULATOR_REGISTER(sum[2]), ACCUMULATOR_REGISTER(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
