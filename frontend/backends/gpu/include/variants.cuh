// Prepares for several kernels in one source, each in a namespace; see sharing.py.
//
// KERNEL then defines only a function, which the source calls from its one ENTRY. The headers that such kernels include
// must either be included here first, or have no include guard.
#include "convert.cuh"
#include "functions.cuh"
#include "monoids.cuh"

#undef KERNEL
#define KERNEL(threads, blocks_per_sm)           \
  constexpr int RESIDENT_BLOCKS = blocks_per_sm; \
  DEVICE void run_variant(const Params& p)

DEVICE constexpr int least(int first, auto... others) {
  ((first = smaller(first, others)), ...);
  return first;
}
