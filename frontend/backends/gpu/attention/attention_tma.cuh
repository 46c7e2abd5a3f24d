// Loads attention's tiles by TMA.
//
// Expects attention.cuh, and operands from `define_for_tma` in varlen.py. Each has a tensor map unless its BOX_ROWS is
// 0, and says whether it HAS_LENGTHS.
#pragma once

#include "hopper_prelude.cuh"

// TMA cannot stop at a length.
template <class T, int ROWS> DEVICE bool suits_tma(int first, int length) {
  return T::BOX_ROWS && (!T::HAS_LENGTHS || (first >= 0 && first + ROWS <= length));
}

// A whole warp calls this. A paged tile takes several boxes, one from each lane.
template <class T, int ROWS, bool IS_READ_ONCE = false>
DEVICE void load_tile(const Params& p, u32 to, u32 barrier, int batch, int head, int row) {
  if constexpr (T::BOX_ROWS > 0)
    if (const int first = T::BOX_ROWS == ROWS ? 0 : thread_index() % 32 * T::BOX_ROWS;
        thread_index() % 32 < ROWS / T::BOX_ROWS) {
      auto at = T::coordinates(p, batch, head, row + first);
#pragma unroll
      for (; at[0] < T::COLUMNS; at[0] += SLAB, to += ROWS * 128)
        if (IS_READ_ONCE) tma_load_once(to + first * 128, T::map(p), barrier, at);
        else tma_load(to + first * 128, T::map(p), barrier, at);
    }
}

template <class T> DEVICE void prefetch_tile(const Params& p, const Job& job, int row) {
  if constexpr (T::BOX_ROWS > 0) {
    auto at = T::coordinates(p, job.batch, job.head, row);
    at[0] = thread_index() % 32 * SLAB;
    if (at[0] < T::COLUMNS) tma_prefetch(T::map(p), at);
  }
}

template <class T> DEVICE void prefetch_map(const Params& p) {
  if constexpr (T::BOX_ROWS > 0) prefetch_tensor_map(T::map(p));
}
