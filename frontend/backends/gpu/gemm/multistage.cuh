// The mainloop of mma.cuh and fma.cuh: a cp.async pipeline. All threads load, STAGES - 1 K tiles ahead of the math.
//
// Expects what schedule.cuh expects, THREADS, STAGES, Params::rows, columns and k, and the operands A and B with:
//   ALONG, VECTOR   the contiguous side in global memory, and the elements of one copy
//   FOLLOWS_K       the next copy in global memory lies along K, as it also does if a run along M or N is just one copy
//   MAJOR, PITCH    the contiguous side in shared memory, and the bytes from one row to the next there
//   IS_COMPUTED     the elements come from prologue(), not from memory
// Where a stage IS_SWIZZLED, a PITCH is a power of two. Otherwise it has padding against bank conflicts.
#pragma once

#include "schedule.cuh"

// Copies one operand's K tiles to shared memory. OUTER is its side other than K, and SIZE the tile's extent there.
template <class T, Side OUTER, int SIZE> struct Loader {
  using Type = typename T::Type;
  using Place = decltype(T::origin(*static_cast<const Params*>(nullptr)));
  static constexpr int BYTES = (T::MAJOR == K ? SIZE : TILE_K) * T::PITCH;

  // NEAR neighbouring threads follow global memory, so that their loads coalesce.
  static constexpr int K_VECTOR = T::ALONG == K ? T::VECTOR : 1, OUTER_VECTOR = T::VECTOR / K_VECTOR;
  static constexpr int NEAR = T::FOLLOWS_K ? smaller(TILE_K / K_VECTOR, T::ALONG == K ? 8 : 32) : smaller(SIZE / OUTER_VECTOR, 32);
  static constexpr int OUTER_STEP = (T::FOLLOWS_K ? THREADS / NEAR : NEAR) * OUTER_VECTOR;
  static constexpr int K_STEP = (T::FOLLOWS_K ? NEAR : THREADS / NEAR) * K_VECTOR;
  static constexpr int OUTER_COPIES = ceil_div(SIZE, OUTER_STEP), COPIES = OUTER_COPIES * ceil_div(TILE_K, K_STEP);

  const Params& p;
  Point origin;
  Index end;  // of this split of K
  int outer, k_offset, outer_left;
  Place places[OUTER_COPIES];

  DEVICE Loader(const Params& p, const WorkTile& work) : p(p), origin(work.origin) {
    end = smaller<Index>(p.k, origin[K] + Index(work.k_tiles) * TILE_K);
    const int near = u32(thread_index()) % NEAR, far = u32(thread_index()) / NEAR;
    outer = (T::FOLLOWS_K ? far : near) * OUTER_VECTOR, k_offset = (T::FOLLOWS_K ? near : far) * K_VECTOR;
    outer_left = smaller<Index>(SIZE, (OUTER == ROW ? Index(p.rows) : Index(p.columns)) - origin[OUTER]) - outer;
#pragma unroll
    for (int i = 0; i < OUTER_COPIES; ++i)
      places[i] = T::origin(p).plus(T::batch(p, origin[BATCH])).plus(move<T, OUTER>(p, outer_index(i)));
  }

  DEVICE Index outer_index(int i) const { return origin[OUTER] + outer + i * OUTER_STEP; }

  // The swizzle permutes a row's 16-byte chunks, so that one chunk of 8 neighbouring rows has no bank conflict.
  static DEVICE u32 swizzled(int outer, int k) {
    const u32 plain = T::MAJOR == K ? outer * T::PITCH + k * sizeof(Type) : k * T::PITCH + outer * sizeof(Type);
    return IS_SWIZZLED ? plain ^ plain / maximum(T::PITCH, 128) % smaller(T::PITCH / 16, 8) * 16 : plain;
  }

  // An element's offset in a stage. Each index is a thread's own plus a constant, which must have no bit in common.
  static DEVICE u32 offset(int outer, int k, int more_outer, int more_k) {
    const u32 more = swizzled(more_outer, more_k), chunk = IS_SWIZZLED ? more & 0x70 : 0;
    return (swizzled(outer, k) ^ chunk) + (more - chunk);
  }

  // Starts one of so many parts of a K tile's copies.
  DEVICE void fetch(u32 to, int k_tile, int part, int parts) const {
    using Values = Vec<Type, T::VECTOR>;
#pragma unroll
    for (int d = 0; d < TILE_K; d += K_STEP) {
      if (TILE_K % K_STEP && k_offset + d >= TILE_K) break;
      const Index k = origin[K] + Index(k_tile) * TILE_K + k_offset + d;
      const Place k_place = T::k(p, k);
#pragma unroll
      for (int i = 0; i < OUTER_COPIES; ++i) {
        if ((d / K_STEP * OUTER_COPIES + i) * parts / COPIES != part) continue;
        if (SIZE % OUTER_STEP && outer + i * OUTER_STEP >= SIZE) break;
        const Place place = places[i].plus(k_place);
        const bool is_valid =  // with &&, ptxas would load the bounds anew under each predicate
            (k < end) & (SEGMENTED != K || k >= 0) & (i * OUTER_STEP < outer_left) & T::contains(p, place);
        const u32 cell = to + offset(outer, k_offset, i * OUTER_STEP, d);
        if constexpr (T::IS_COMPUTED) {
          const Values values = prologue(Memory<T::VECTOR>{p, {origin[BATCH], outer_index(i), 0, k}, is_valid});
          write(shared(cell), is_valid ? values : Values{});
        } else if constexpr (sizeof(Values) >= 4) {
          copy_async<sizeof(Values), T::FOLLOWS_K && T::ALONG != K>(cell, T::address(p, place), is_valid);
        } else {
          write(shared(cell), is_valid ? read<Values>(T::address(p, place)) : Values{});
        }
      }
    }
  }
};

using LoaderA = Loader<A, ROW, TILE_ROWS>;
using LoaderB = Loader<B, COLUMN, TILE_COLUMNS>;
constexpr int STAGE_BYTES = LoaderA::BYTES + LoaderB::BYTES;

// Calls multiply(a_tile, b_tile, k) for each STEP of each K tile. The next copies start in PARTS between the steps, with
// no branch around them, so that they overlap the math and do not hold up its reads of shared memory.
template <int STEP, int PARTS, class Multiply>
DEVICE void mainloop(const Params& p, const WorkTile& work, Multiply multiply) {
  static_assert(STAGES >= 2 && TILE_K % STEP == 0 && PARTS <= TILE_K / STEP);
  const LoaderA a(p, work);
  const LoaderB b(p, work);
  const auto fetch = [&](int stage, int k_tile, int part, int parts) {
    a.fetch(stage * STAGE_BYTES, k_tile, part, parts), b.fetch(stage * STAGE_BYTES + LoaderA::BYTES, k_tile, part, parts);
    if (part == parts - 1) commit_copies();
  };
  await_previous_kernel();
#pragma unroll 1
  for (int k_tile = 0; k_tile < STAGES - 1; ++k_tile) fetch(k_tile, k_tile, 0, 1);
#pragma unroll 1
  for (int k_tile = 0, stage = 0, idle = STAGES - 1; k_tile < work.k_tiles; ++k_tile) {
    await_copies<STAGES - 2>();
    sync_block();
#pragma unroll
    for (int step = 0; step < TILE_K / STEP; ++step) {
      multiply(stage * STAGE_BYTES, stage * STAGE_BYTES + LoaderA::BYTES, step * STEP);
      if (step < PARTS) fetch(idle, k_tile + STAGES - 1, step, PARTS);
    }
    idle = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
  }
}
