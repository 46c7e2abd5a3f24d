// The forward pass of attention, O = softmax(Q K') V, with an online softmax. Resident0 is Q, Streamed0 is K and
// Streamed1 is V.
//
// Phases of each step:
//   1. S = Q K'. Modify and mask the scores, and find each row's maximum.
//   2. Update the running maxima and sums, rescale the accumulators, and round the probabilities P.
//   3. O += P V.
// After a job's last step, divide O by the row sums and store it with the statistics.
//
// Expects attention.cuh, a Mainloop, the results Out, Stats, RowMax and Amax, sink(), GIVES_NAN for a row that sees
// nothing, and HIDES_NAN for one whose weights are NaN. With SUMS_ROUNDED, the row sums are those of P as it is rounded,
// so that the weights add up to 1. P and the row sums are multiplied by 2 to the WEIGHT_EXPONENT, so that small weights
// survive in FP8.
//
// Few steps raise a maximum much, and any number near it serves the softmax as well. So a softmax may keep its maxima,
// which saves the search and the rescaling. One that IS_LAZY finds out afterwards whether it could, so its exponentials
// overlap P V if it HAS_SPARE_OPERAND: registers for two steps' P. One that CHECKS_FIRST keeps no scores for a second try.
// A pass HAS_PLAIN_STEPS if its scores need only a scale, wherever no mask or bias reaches. If it ALTERNATES between
// the two sets of registers there, it need not copy P.
#pragma once

// Where few steps are not plain, keeping their maxima would not repay its code.
constexpr bool KEEPS_IN_ANY_STEP = !HAS_PLAIN_STEPS || HAS_BIAS;
constexpr float WEIGHT_SCALE = 1 << WEIGHT_EXPONENT;
DEVICE float raised(float exponent) { return WEIGHT_EXPONENT ? exponent + WEIGHT_EXPONENT : exponent; }

using Accumulators = float[PADDED<Streamed1> / 2];

// The maximum of a thread's own scores in each of its rows.
DEVICE Vec<float, 2> own_maxima(const float (&scores)[SCORES]) {
  Vec<float, 4> chains{scores[0], scores[1], scores[2], scores[3]};  // two independent ones for each row
#pragma unroll
  for (int i = 4; i < SCORES; ++i) chains[i % 4] = maximum(chains[i % 4], scores[i]);
  return {maximum(chains[0], chains[1]), maximum(chains[2], chains[3])};
}

// The same, but at least 0. Positive floats are ordered like their bits, and one instruction finds the greatest of three
// integers.
DEVICE Vec<float, 2> positive_maxima(const float (&numbers)[SCORES]) {
  Vec<int, 4> chains{};
#pragma unroll
  for (int i = 0; i < SCORES; ++i) chains[i / 2 % 4] = maximum(chains[i / 2 % 4], reinterpret<int>(numbers[i]));
  return {reinterpret<float>(maximum(chains[0], chains[2])), reinterpret<float>(maximum(chains[1], chains[3]))};
}

DEVICE Vec<float, 2> across_rows(const Vec<float, 2>& own) {
  const auto greater = [](float a, float b) { return maximum(a, b); };
  return {across_row(own[0], greater), across_row(own[1], greater)};
}

DEVICE Vec<float, 2> maxima_of(const float (&scores)[SCORES]) { return across_rows(own_maxima(scores)); }

struct Softmax {
  Vec<float, 2> row_max, row_sum;  // each of a row's four threads holds a partial row_sum
  Vec<float, 2> peaks;             // a lazy softmax in FP8 keeps the thread's true maxima too
  bool is_settled;                 // whether the softmax IS_LAZY, and all of the warp's rows have seen a score

  DEVICE void start(const Params& p, const Job& job) {
    is_settled = false, peaks = {-infinity(), -infinity()};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int tile_row = tile_row_of(job.warp, half);
      row_max[half] =
          job.split || job.position(tile_row) >= job.rows ? -infinity() : sink(p, job.batch, job.head_of(tile_row));
      row_sum[half] = row_max[half] == -infinity() ? 0 : WEIGHT_SCALE / 4;
    }
  }

  static DEVICE float unit_of(const Params& p, const Job& job) { return job.has_bias() ? 1 : job.score_unit(p); }
  DEVICE float base_of(int half) const { return row_max[half] == -infinity() ? 0 : row_max[half]; }

  // Whether none of the warp's scores is far above its row's maximum.
  DEVICE bool stays_near(const Params& p, const Job& job, const float (&scores)[SCORES]) const {
    constexpr float LARGEST_RISE = 5.5f;
    const Vec<float, 2> greatest = positive_maxima(scores);
    const auto is_near = [&](int half) { return greatest[half] * unit_of(p, job) - row_max[half] <= LARGEST_RISE; };
    return !ballot(!(is_near(0) & is_near(1)));
  }

  // Finds the probabilities with the old maxima. It fails if they come out too large, or NaN.
  DEVICE bool try_update(const Params& p, const Job& job, const float (&scores)[SCORES], const Dropout& dropout,
                         OperandA& probabilities) {
    constexpr float LARGEST_SUM = 256, LARGEST_EXPONENT = 8.75f;  // 2 to that power is within FP8_E4M3
    const float unit = unit_of(p, job);
    float exponents[SCORES], weights[SCORES];
    Vec<float, 2> sums{-0.f, -0.f};
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      const float base = row_max[half_of(i)];
      exponents[i] = IS_MODERATE && !HAS_BIAS ? multiply_add(scores[i], unit * LOG2_E, raised(multiply(base, -LOG2_E)))
                                              : raised((scores[i] * unit - base) * LOG2_E);
      weights[i] = rough_exp2(exponents[i]), sums[half_of(i)] += weights[i];
    }
    const Vec<float, 2> greatest = positive_maxima(exponents);  // FP8 has little room, so each weight is checked
    dropout.apply(p, job, weights);
    probabilities = as_operand<Weight>(weights);
#pragma unroll
    for (auto& fragment : probabilities.items)
#pragma unroll
      for (u32& word : fragment.items) word = opaque(word);  // rounded now, or the weights would stay in registers
#pragma unroll
    for (int half = 0; half < 2 && WEIGHT_EXPONENT; ++half)  // likewise summed now, though the test does not read these
      sums[half] = reinterpret<float>(opaque(reinterpret<u32>(sums[half])));
    const bool fits = WEIGHT_EXPONENT ? maximum(greatest[0], greatest[1]) <= LARGEST_EXPONENT : sums[0] + sums[1] <= LARGEST_SUM;
    if (ballot(!fits)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (WEIGHT_EXPONENT) peaks[half] = maximum(peaks[half], row_max[half] + (greatest[half] - WEIGHT_EXPONENT) * (1 / LOG2_E));
      row_sum[half] += sums[half];
    }
    return true;
  }

  DEVICE void raise_maxima(const Params& p, const Job& job, const Vec<float, 2>& step_max, Accumulators& acc) {
    Vec<float, 2> rescale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = row_max[half];
      row_max[half] = maximum(before, multiply(step_max[half], unit_of(p, job)));
      rescale[half] = rough_exp2((before - base_of(half)) * LOG2_E), row_sum[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < PADDED<Streamed1> / 2; ++i) acc[i] *= rescale[half_of(i)];
    if (IS_LAZY && KEEPS_IN_ANY_STEP) is_settled = !ballot(row_max[0] == -infinity() || row_max[1] == -infinity());
  }

  // Turns a step's scores into probabilities, relative to the current maxima.
  DEVICE OperandA weigh(const Params& p, const Job& job, float (&scores)[SCORES], const Dropout& dropout) {
    Vec<float, 2> offset;
#pragma unroll
    for (int half = 0; half < 2; ++half) offset[half] = raised(is_moderate(job) ? multiply(base_of(half), -LOG2_E) : -0.f);
    if (!is_moderate(job))
#pragma unroll
      for (int i = 0; i < SCORES; ++i) scores[i] -= base_of(half_of(i));
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      scores[i] = rough_exp2(scores[i] * (unit_of(p, job) * LOG2_E) + offset[half_of(i)]);
      row_sum[half_of(i)] += SUMS_ROUNDED ? cast<float>(cast<Weight>(scores[i])) : scores[i];
    }
    dropout.apply(p, job, scores);
    return as_operand<Weight>(scores);
  }

  DEVICE void finish(const Params& p, const TileCoord& coord, const Mainloop& mainloop, const Accumulators& acc) const {
    Vec<float, 2> sums, factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] = across_row(row_sum[half], [](float a, float b) { return a + b; });
      factors[half] = sums[half] == 0 && (IS_SPLIT || !GIVES_NAN) ? 0 : rough_reciprocal(sums[half]) * keep_scale(p);
    }
    const auto peak = [&](int half) { return half ? row_max[1] : row_max[0]; };
    put_for_rows<Stats>(p, coord, mainloop.warp, [&](int half) {
      const float origin = IS_SPLIT && !same<RowMax, void> ? 0 : peak(half);  // the merge adds the peak, which may be huge
      return origin + log((half ? sums[1] : sums[0]) / WEIGHT_SCALE);
    });
    Vec<float, 2> greatest = row_max;
    if (IS_LAZY && !same<RowMax, void>) greatest = across_rows({maximum(peaks[0], row_max[0]), maximum(peaks[1], row_max[1])});
    put_for_rows<RowMax>(p, coord, mainloop.warp, [&](int half) { return half ? greatest[1] : greatest[0]; });
    RowAmax amax;
    amax.include(acc), amax.put(p, coord, mainloop.warp, factors);
    if constexpr (HIDES_NAN && !IS_SPLIT) {
      Accumulators kept;
#pragma unroll
      for (int i = 0; i < PADDED<Streamed1> / 2; ++i)
        kept[i] = factors[half_of(i)] > 0 ? acc[i] * factors[half_of(i)] : 0;
      put_rows<Out>(p, coord, mainloop.warp, kept, {1.f, 1.f}, mainloop.staging());
    } else {
      put_rows<Out>(p, coord, mainloop.warp, acc, factors, mainloop.staging());
    }
  }
};

// Waits for a step's Q K', and turns it into masked scores.
template <int PENDING>
DEVICE Dropout take_scores(const Params& p, Mainloop& mainloop, const Job& job, float (&scores)[SCORES]) {
  const Mask mask(p, job);
  const Dropout dropout(p, job);
  mainloop.await<PENDING>(scores), mainloop.release<STREAMED0>();
  mainloop.release<RESIDENT>(job.is_last_step());
  modify(p, job, scores, has_staged_tiles(job) ? mainloop.take<STAGED_TILES>() : 0);
  if (has_staged_tiles(job)) mainloop.release<STAGED_TILES>();
  mask.apply(p, job, scores, -infinity());
  return dropout;
}

DEVICE void one_step_at_a_time(const Params& p, Mainloop& mainloop) {
  for (Job job(mainloop.warp); job.next(p);) {
    const u32 queries = mainloop.begin(job);
    Softmax softmax;
    softmax.start(p, job);
    Accumulators acc{};
    do {
      float scores[SCORES];
      const u32 keys = mainloop.take<STREAMED0>(), values = mainloop.take<STREAMED1>();
      if (job.position(job.warp * 16) >= job.rows) continue;  // in decoding, the other warps only load
      mainloop.start_scores<Streamed0>(scores, queries, keys);
      const Dropout dropout = take_scores<0>(p, mainloop, job, scores);
      softmax.raise_maxima(p, job, maxima_of(scores), acc);
      mainloop.start_accumulate<Streamed1>(acc, softmax.weigh(p, job, scores, dropout), values);
      mainloop.await<0>(acc), mainloop.release<STREAMED1>();
    } while (job.next_step(p));
    softmax.finish(p, job, mainloop, acc);
  }
}

// A copy that ptxas cannot elide. It would build the next probabilities in the registers that a wgmma still reads, and
// then serialize all wgmmas.
DEVICE OperandA copied(const Params& p, OperandA probabilities) {
#pragma unroll
  for (auto& fragment : probabilities.items)
#pragma unroll
    for (u32& word : fragment.items) word ^= p.zero;
  return probabilities;
}

// Turns a step's scores into the next probabilities, while the P V of the step before ends. If the job is new,
// that step has `ended` another, which is then finished. With IS_READ, that P V reads the same `probabilities`.
template <bool MAY_KEEP_MAXIMA, bool IS_READ = true>
DEVICE void next_probabilities(const Params& p, Mainloop& mainloop, const Job& job, const TileCoord& ended, bool is_new,
                               Softmax& softmax, float (&scores)[SCORES], const Dropout& dropout, Accumulators& acc,
                               OperandA& probabilities) {
  if (MAY_KEEP_MAXIMA && softmax.is_settled && !is_new) {
    if (!HAS_SPARE_OPERAND) mainloop.await<0>(acc);
    if (OperandA next; softmax.try_update(p, job, scores, dropout, next)) {
      mainloop.await<0>(acc), mainloop.release<STREAMED1>();
      probabilities = HAS_SPARE_OPERAND && IS_READ ? copied(p, next) : next;
      return;
    }
  }
  const bool rises = !(MAY_KEEP_MAXIMA && CHECKS_FIRST) || is_new || !softmax.stays_near(p, job, scores);
  const Vec<float, 2> step_max = rises ? maxima_of(scores) : Vec<float, 2>{};
  // The branch keeps ptxas from moving the wait ahead of the search for the maxima.
  if (is_new) mainloop.await<0>(acc), softmax.finish(p, ended, mainloop, acc), clear(acc), softmax.start(p, job);
  mainloop.await<0>(acc), mainloop.release<STREAMED1>();
  if (rises) softmax.raise_maxima(p, job, step_max, acc);
  probabilities = softmax.weigh(p, job, scores, dropout);
}

// Little overlaps a warp's branches and address arithmetic, so most steps take this loop, which has no masks and no jobs.
DEVICE void plain_steps(const Params& p, Mainloop& mainloop, Job& job, u32 queries, Softmax& softmax, Accumulators& acc,
                        OperandA& probabilities) {
  constexpr bool LOOKS_AHEAD = CHECKS_FIRST && STAGES > 2;  // waits for the next keys behind this step's Q K'
  int left = job.skip_plain_steps(p);
  if (!left) return;
  u32 keys = LOOKS_AHEAD ? mainloop.take<STREAMED0>() : 0;
  const auto step = [&](const OperandA& current, OperandA& next) {
    float scores[SCORES];
    if (!LOOKS_AHEAD) keys = mainloop.take<STREAMED0>();
    if (PADDED<Streamed0> > 128) queries = opaque(queries);
    mainloop.await_turn();
    mainloop.start_scores<Streamed0>(scores, queries, keys);
    const u32 values = mainloop.take<STREAMED1>();
    if (LOOKS_AHEAD && left > 1) keys = mainloop.take<STREAMED0>(1);
    mainloop.start_accumulate<Streamed1>(acc, current, values);
    mainloop.pass_turn();
    mainloop.await<1>(scores), mainloop.release<STREAMED0>();
    softmax.is_settled = IS_LAZY;  // A try without maxima only fails.
    next_probabilities<true, !ALTERNATES>(p, mainloop, job, job, false, softmax, scores, Dropout(p, job), acc, next);
  };
#pragma unroll 1
  do {
    if constexpr (ALTERNATES) {
      OperandA spare;
      step(probabilities, spare);
      if (left == 1) probabilities = copied(p, spare);
      else --left, step(spare, probabilities);
    } else {
      step(probabilities, probabilities);
    }
  } while (--left);
  mainloop.release<RESIDENT>(job.is_last_step());
}

// Software pipelining for wgmma: each step's Q K' is issued with the previous step's P V, even across jobs.
DEVICE void overlapping_steps(const Params& p, Mainloop& mainloop) {
  Job job(mainloop.warp);
  Softmax softmax;
  TileCoord coord;
  Accumulators acc{};
  float scores[SCORES];

  if (!job.next(p)) return;
  u32 queries = mainloop.begin(job);
  softmax.start(p, job);
  mainloop.start_scores<Streamed0>(scores, queries, mainloop.take<STREAMED0>());
  const Dropout first = take_scores<0>(p, mainloop, job, scores);
  softmax.raise_maxima(p, job, maxima_of(scores), acc);
  OperandA probabilities = softmax.weigh(p, job, scores, first);
  while (true) {
    if (HAS_PLAIN_STEPS) plain_steps(p, mainloop, job, queries, softmax, acc, probabilities);
    const bool is_new = !job.next_step(p);
    if (is_new) {
      coord = job;
      if (!job.next(p)) break;
      queries = mainloop.begin(job);
    }
    const u32 keys = mainloop.take<STREAMED0>();
    if (PADDED<Streamed0> > 128) queries = opaque(queries);  // otherwise its many descriptors would hold registers
    mainloop.await_turn();
    mainloop.start_scores<Streamed0>(scores, queries, keys);
    mainloop.start_accumulate<Streamed1>(acc, probabilities, mainloop.take<STREAMED1>());
    mainloop.pass_turn();
    const Dropout dropout = take_scores<1>(p, mainloop, job, scores);
    next_probabilities<KEEPS_IN_ANY_STEP>(p, mainloop, job, coord, is_new, softmax, scores, dropout, acc, probabilities);
  }
  mainloop.start_accumulate<Streamed1>(acc, probabilities, mainloop.take<STREAMED1>());
  mainloop.await<0>(acc);
  softmax.finish(p, coord, mainloop, acc);
}

DEVICE void compute(const Params& p, Mainloop& mainloop) {
  if constexpr (Mainloop::IS_ASYNCHRONOUS) overlapping_steps(p, mainloop);
  else one_step_at_a_time(p, mainloop);
}
