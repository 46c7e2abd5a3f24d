// Gives a persistent block its next tile.
//
// A grouped matmul's tiles differ in length. In a fixed order the blocks would drift apart, until L2 no longer held the
// operands that neighbouring tiles share. So there a cluster's first thread claims each tile from the counter
// Params::claimed, when it has nothing left to load, and passes it to every warp through shared memory.
#pragma once

#include "schedule.cuh"

struct TileSlots {
  u64 written[2], read[2];  // mbarriers
  u32 tiles[2];
};

// START is the offset of the TileSlots. Each of the block's WARPS has a queue of its own, and takes every tile.
template <u32 START, int WARPS> struct TileQueue {
  static constexpr u32 WRITTEN = START, READ = WRITTEN + 16, TILES = READ + 16;
  u32 taken = 0;

  static DEVICE void init(int slot) {
    if constexpr (CLUSTER > 1) init_dsmem_barrier(WRITTEN + 8 * slot);
    else mbarrier_init(WRITTEN + 8 * slot, 1);
    mbarrier_init(READ + 8 * slot, WARPS * CLUSTER);
  }

  // Either all of a warp's lanes call this, or only its first.
  template <bool IS_WHOLE_WARP> DEVICE Index after(const auto& p, Index tile) {
    if constexpr (SEGMENTED) {
      const bool claims = !IS_WHOLE_WARP && thread_index() == 0 && block_index() % CLUSTER == 0;
      if (claims) publish(block_count() + atomic_add((int*)p.claimed, CLUSTER));
      const u32 slot = taken % 2, earlier_uses = taken++ / 2;
      if constexpr (CLUSTER > 1) await_dsmem_barrier(WRITTEN + 8 * slot, earlier_uses, sizeof(u32));
      else mbarrier_wait(WRITTEN + 8 * slot, earlier_uses % 2);
      tile = read<u32>(shared(TILES + 4 * slot));
      if (IS_WHOLE_WARP) tile = shuffle(tile, 0);
      if (tile >= tile_count(p)) {
        if (claims) await_readers();  // The block must outlive the other blocks' arrivals.
      } else if (thread_index() % 32 == 0) {
        if constexpr (CLUSTER > 1) mbarrier_arrive_at(0, READ + 8 * slot);
        else mbarrier_arrive(READ + 8 * slot);
      }
      return tile;
    } else {
      return tile + block_count();
    }
  }

  DEVICE void await_readers() const { mbarrier_wait(READ + taken % 2 * 8, taken / 2 % 2 ^ 1); }

  DEVICE void publish(u32 first) const {
    const u32 barrier = WRITTEN + taken % 2 * 8, slot = TILES + taken % 2 * 4;
    await_readers();
    if constexpr (CLUSTER == 1) write(shared(slot), first), mbarrier_arrive(barrier);
    else for (int rank = 0; rank < CLUSTER; ++rank) store_dsmem(rank, barrier, slot, first + rank);
  }
};
