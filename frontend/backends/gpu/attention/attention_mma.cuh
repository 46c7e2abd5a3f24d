// Attention's mainloop and kernel for sm_80 and newer, with cp.async, ldmatrix and mma.sync.
//
// All threads both load and compute. A job starts by fetching its resident operands and STAGES - 1 steps. Each step
// then waits for its own stage, refills the stage of the step before, and runs the PASS's phases.
//
// Shared memory: the resident operands, STAGES stages of Streamed0, Streamed1 and statistics, then their mbarriers.
//
// Expects from mma.py: the names in attention.cuh, PASS, BLOCKS_PER_SM, SHARED_BYTES, MMA_INSTRUCTION, and
// READS_ONCE if no key is read twice and L2 could not keep them for the next launch.
#include "attention.cuh"

constexpr int THREADS = 2 * TILE_ROWS;
constexpr u32 STAGE_BYTES = OPERAND_BYTES[STREAMED0] + OPERAND_BYTES[STREAMED1] + OPERAND_BYTES[STATISTICS];
constexpr u32 FIRST_STAGE = OPERAND_BYTES[RESIDENT];
static_assert(FIRST_STAGE + STAGES * STAGE_BYTES <= SHARED_BYTES, "mma.py reserves too little shared memory");
static_assert(!PERSISTENT && !IS_DYNAMIC && !STAGED_BYTES);

#include "attention_loader.cuh"

// An infinity counts only in the main product of 3xTF32, as the corrections would turn it into NaN.
DEVICE Vec<u32, 4> finite(Vec<u32, 4> words) {
#pragma unroll
  for (u32& word : words.items) word = fabs(reinterpret<float>(word)) < infinity() ? word : 0;
  return words;
}

DEVICE Vec<u32, 4> dropped(Vec<u32, 4> words) {
#pragma unroll
  for (u32& word : words.items)
    word = reinterpret<u32>(reinterpret<float>(word) - reinterpret<float>(round_to_tf32(word)));
  return words;
}

struct Mainloop {
  static constexpr bool IS_ASYNCHRONOUS = false;
  const Params& p;
  const int warp = u32(thread_index()) / 32, lane = u32(thread_index()) % 32;
  Loader loader;
  Job ahead;
  bool has_more, is_first;
  u32 stage;  // of the current step

  DEVICE u32 begin(const Job& job) {
    if (job.round || SUMS_SCORES) sync_block();
    const auto resident = [&]<class T>(T, u32 to) {
      fetch_tile<T, TILE_ROWS>(p, to, [&](int tile_row) { return resident_row<T>(p, job, tile_row); });
    };
    resident(Resident0{}, 0);
    if (HAS_GRADIENT) resident(Resident1{}, RESIDENT1_OFFSET);
    ahead = job, has_more = is_first = true;
#pragma unroll 1
    for (stage = 0; stage < STAGES - 1; ++stage) fetch_step();
    return 0;
  }

  DEVICE void fetch_step() {
    if (has_more) {
      loader.fill(p, ahead, stage, place<STREAMED0>(), place<STREAMED1>());
#pragma unroll
      for (int first = 0; first < TILE_COLUMNS && IS_TRANSPOSED; first += THREADS)
        put_statistics(place<STATISTICS>(), first + thread_index(), column_statistics(p, ahead, first + thread_index()));
      has_more = ahead.next_step(p);
    }
    commit_copies();
  }

  template <Operand WHICH> DEVICE u32 place() const {
    constexpr u32 BEFORE =
        (WHICH > STREAMED0) * OPERAND_BYTES[STREAMED0] + (WHICH > STREAMED1) * OPERAND_BYTES[STREAMED1];
    return FIRST_STAGE + stage * STAGE_BYTES + BEFORE;
  }

  // The offset of an operand's current stage. Taking STREAMED0 starts a step.
  template <Operand WHICH> DEVICE u32 take(u32 = 0) {
    if (WHICH == STREAMED0) {
      const u32 arrived = stage + 1 == STAGES ? 0 : stage + 1;
      loader.await(arrived);
      convert_arrivals(FIRST_STAGE + arrived * STAGE_BYTES);
      sync_block(), fetch_step();
      stage = arrived;
    }
    return place<WHICH>();
  }

  DEVICE void convert_arrivals(u32 tiles) {
    if (is_first) convert_tile<Resident0, TILE_ROWS>(0);
    if (is_first && HAS_GRADIENT) convert_tile<Resident1, TILE_ROWS>(RESIDENT1_OFFSET);
    is_first = false;
    convert_tile<Streamed0, TILE_COLUMNS>(tiles);
    convert_tile<Streamed1, TILE_COLUMNS>(tiles + tile_bytes<Streamed0>(TILE_COLUMNS));
  }

  template <Operand WHICH> DEVICE void release(bool = true) const {}
  template <int PENDING> DEVICE void await(auto& acc) const {}
  DEVICE void await_turn() const {}
  DEVICE void pass_turn() const {}
  DEVICE u32 staging() const { return tile_offset<TILE_ROWS>(warp * 16, 0); }  // reuses the warp's resident rows

  template <class T> DEVICE void start_scores(float (&scores)[SCORES], u32 resident, u32 tile) const {
    clear(scores);
#pragma unroll
    for (int k = 0; k < PADDED<T>; k += MMA_K) {
      const auto a =
          load_matrices<false>(resident + tile_offset<TILE_ROWS>(warp * 16 + lane % 16, lane / 16 * VECTOR, k));
#pragma unroll
      for (int i = 0; i < TILE_COLUMNS; i += 16)
        multiply_add(&scores[i / 2], a,
                     load_matrices<false>(tile + i * 128 +
                                          tile_offset<TILE_COLUMNS>(lane % 8 + lane / 16 * 8, lane / 8 % 2 * VECTOR, k)));
    }
  }

  template <class T>
  DEVICE void start_accumulate(float (&acc)[PADDED<T> / 2], const OperandA& probabilities, u32 tile) const {
    if constexpr (ELEMENT == 2) {
#pragma unroll
      for (int k = 0; k < TILE_COLUMNS; k += 16)
#pragma unroll
        for (int i = 0; i < PADDED<T>; i += 16)
          multiply_add(&acc[i / 2], probabilities[k / 16],
                       load_matrices<true>(tile + k * 128 + tile_offset<TILE_COLUMNS>(lane % 16, lane / 16 * 8, i)));
    } else {
#pragma unroll
      for (int i = 0; i < PADDED<T>; i += 16) {
        float step[8]{};  // tensor cores truncate their sums, so 3xTF32 keeps those short
#pragma unroll
        for (int k = 0; k < TILE_COLUMNS; k += 8) {
          Vec<u32, 4> b;  // ldmatrix cannot transpose 4-byte elements
#pragma unroll
          for (int j = 0; j < 4; ++j)
            b[j] = read<u32>(shared(tile + k * 128 +
                                    tile_offset<TILE_COLUMNS>(lane % 4 * 2 + j % 2, lane / 4, i + j / 2 * 8)));
          multiply_add(IS_3XTF32 ? step : &acc[i / 2], probabilities[k / 8], b);
        }
#pragma unroll
        for (int j = 0; j < 8 && IS_3XTF32; ++j) acc[i / 2 + j] += step[j];
      }
    }
  }

  // Two MMAs, side by side. 3xTF32 also multiplies by what rounding to TF32 drops of each operand.
  static DEVICE void multiply_add(float* acc, const Vec<u32, 4>& a, const Vec<u32, 4>& b) {
    const auto both = [&](const Vec<u32, 4>& a, const Vec<u32, 4>& b) {
      mma<Element, Element>(acc, a, b[0], b[1]), mma<Element, Element>(acc + 4, a, b[2], b[3]);
    };
    if (IS_3XTF32) both(dropped(finite(a)), rounded(finite(b))), both(rounded(finite(a)), dropped(finite(b)));
    if (IS_3XTF32) both(rounded(a), rounded(b));
    else both(a, b);
  }
};

#include PASS

KERNEL(THREADS, BLOCKS_PER_SM) {
  Loader::start(p);
  if (Job job; READS_ONCE && MAY_PREFETCH && job.next(p))
    Loader::prefetch<Streamed0>(p, job), Loader::prefetch<Streamed1>(p, job);
  await_previous_kernel();
  Mainloop mainloop{p};
  compute(p, mainloop);
}
