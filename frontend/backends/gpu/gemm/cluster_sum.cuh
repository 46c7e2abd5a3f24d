// Split-K inside a cluster: its CLUSTER_SPLITS blocks have the same tile, and add up their accumulators through
// distributed shared memory. Each of the tile's WARPS is finished by one block, to whose inbox the others send their sums.
#pragma once

#include "hopper_prelude.cuh"

// A thread has so many SUMS. FULL is the offset of an mbarrier that counts the bytes in the INBOX.
template <int WARPS, int SUMS, u32 FULL, u32 INBOX> struct ClusterSum {
  static constexpr int SHARE = ceil_div(WARPS, CLUSTER_SPLITS), OTHERS = CLUSTER_SPLITS - 1;
  static constexpr u32 WARP_BYTES = 32 * SUMS * 4, INBOX_BYTES = SHARE * OTHERS * WARP_BYTES;
  static_assert(SUMS % 4 == 0 && sizeof(Accumulator) == 4 && (OTHERS == 0 || INBOX % 16 == 0));
  using Quad = Vec<Accumulator, 4>;

  static DEVICE int rank() { return u32(block_index()) % CLUSTER_SPLITS; }
  static DEVICE bool finishes(int warp) { return OTHERS == 0 || warp / SHARE == rank(); }

  // One thread calls this before the cluster is joined.
  static DEVICE void init() {
    mbarrier_init(FULL, 1);
    mbarrier_arrive_expect_tx(FULL, maximum(0, smaller(SHARE, WARPS - rank() * SHARE)) * OTHERS * WARP_BYTES);
  }

  // Afterwards, a warp that this block finishes has the whole sums. They are added in a fixed order.
  template <int M, int N> static DEVICE void gather(Accumulator (&acc)[M][N], int warp) {
    if constexpr (OTHERS > 0) {
      const u32 owner = warp / SHARE, first = INBOX + warp % SHARE * OTHERS * WARP_BYTES + thread_index() % 32 * 16;
      const auto each_quad = [&](u32 sender, auto visit) {
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) visit(&acc[i / N][i % N], first + sender * WARP_BYTES + i * 128);
      };
      if (!finishes(warp))
        return each_quad(rank() - (rank() > owner), [&](const Accumulator* own, u32 to) {
          store_dsmem(owner, FULL, to, reinterpret<Bits<16>>(Quad{own[0], own[1], own[2], own[3]}));
        });
      mbarrier_wait(FULL, 0);
#pragma unroll 1  // or the loads of all senders would be hoisted, and spill
      for (int sender = 0; sender < OTHERS; ++sender)
        each_quad(sender, [](Accumulator* own, u32 from) {
          const auto sent = read<Quad>(shared(from));
#pragma unroll
          for (int i = 0; i < 4; ++i) own[i] = add(own[i], sent[i]);
        });
    }
  }
};
