// A backward pass of attention. One block sums each row of a gradient, so the order is fixed and there are no atomics.
//
//                 Resident0, 1   Streamed0, 1   Out          OutSecond, if HAS_DV   ScoreGradient
//   plain         Q, dO          K, V           dQ = dS K
//   transposed    K, V           Q, dO          dK = dS' Q   dV = P' dO
//   SUMS_SCORES   Q, dO          K, V                                               dS, summed over sequences
//
// If all keys fit in one step, the pass that SUMS_SCORES computes dQ too. So does a transposed pass that ADDS_DQ, one
// step late; see attention_dq.cuh.
//
// Phases of each step:
//   1. S = Q K' and dP = dO V'.
//   2. While dP is computed, recompute the probabilities P from S and the saved log-sum-exp, and start dV += P' dO.
//   3. dS = P * (dP - delta), and the other product in the table. The results are stored after the job's last step.
//
// Expects attention.cuh, a Mainloop, the results Out, OutSecond, ScoreGradient and Amax, and gradient() and
// gradient_scale(). HAS_DERIVATIVE says whether gradient() does anything. Where P and dS are rounded to FP8, scale_s()
// and scale_dp() multiply them first.
#pragma once

constexpr bool ROUNDS_TO_FP8 = sizeof(Gradient) == 1;

// What dQ and dK still lack. Rounding to FP8 depends on the scale, which then cannot wait.
DEVICE Vec<float, 2> gradient_factors(const Params& p) {
  const float factor = ROUNDS_TO_FP8 ? 1 : gradient_scale(p);
  return {factor, factor};
}

#ifdef SECOND_WGMMA_INSTRUCTION
#include "attention_dq.cuh"
#else
struct DqTerm {  // stands in for that of attention_dq.cuh in the other passes
  DEVICE DqTerm(Mainloop&) {}
  DEVICE void store_ds(const OperandA&) {}
  DEVICE void share_ds() {}
  DEVICE void start(u32, bool) {}
  DEVICE void take() {}
  template <int PENDING> DEVICE void await() {}
  DEVICE void put(const Params&, const Job&) {}
  DEVICE void release() {}
};
#endif

// Stores the tile of dS that a job has summed over its sequences.
template <class T> DEVICE void put_scores(const Params& p, const Job& job, const float (&sums)[SCORES]) {
  if constexpr (!same<T, void>) {
    int batch = job.batch;
    batch = take_narrow(batch, p.batches);
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      const int query = job.position(tile_row_of(job.warp, half_of(i)));
      const int key = job.split * TILE_COLUMNS + first_column() + column_of(i);
      if (query < p.queries && key < p.keys)
        T::row(p, batch, job.head_of(tile_row_of(job.warp, half_of(i))), query)[key * T::step(p)] =
            sums[i] * (same<Out, void> ? gradient_scale(p) : 1);
    }
  }
}

// Computes the deltas of a thread's two rows, and stores them for the other passes.
template <class O, class DO, class D>
DEVICE void find_deltas(const Params& p, const Job& job, Vec<Vec<float, 2>, 2>& of_rows) {
  if constexpr (!same<O, void>) {
    Vec<float, 2> sums{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto *o = resident_row<O>(p, job, tile_row_of(job.warp, half)),
                 *d_o = resident_row<DO>(p, job, tile_row_of(job.warp, half));
#pragma unroll
      for (int first = 0; first < O::COLUMNS; first += 4 * VECTOR) {
        const int column = first + first_column() / 2 * VECTOR;
        const bool is_real = o && (first + 4 * VECTOR <= O::COLUMNS || column < O::COLUMNS);
        const auto a = cast<float>(read_if<typename O::Type, VECTOR>(o + column, is_real));
        const auto b = cast<float>(read_if<typename O::Type, VECTOR>(d_o + column, is_real));
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) sums[half] += a[i] * b[i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int tile_row = tile_row_of(job.warp, half), query = job.position(tile_row);
      of_rows[half][1] = across_row(sums[half], [](float a, float b) { return a + b; });
      if (first_column() == 0 && query < job.rows)
        *D::row(p, job.batch, job.head_of(tile_row), query) = of_rows[half][1];
    }
  }
}

DEVICE void compute(const Params& p, Mainloop& mainloop) {
  constexpr bool HAS_OUT = !same<Out, void>;
  // dS comes before dV's MMA where registers are short, which frees those of dP and of what a derivative reads.
  constexpr bool IS_DS_FIRST = HAS_DERIVATIVE || ADDS_DQ;
  const float keeping = keep_scale(p);
  const float weight_scale = scale_s(Memory<1>{p}), ds_scale = gradient_scale(p) * scale_dp(Memory<1>{p});
  float sums[SCORES]{};
  for (Job job(mainloop.warp); job.next(p);) {
    const u32 resident = mainloop.begin(job);
    Vec<Vec<float, 2>, 2> of_rows;
#pragma unroll
    for (int half = 0; half < 2 && !IS_TRANSPOSED; ++half) {
      const int tile_row = tile_row_of(mainloop.warp, half), query = job.position(tile_row);
      of_rows[half] = statistics_of<Stats, Delta>(p, job.batch, job.head_of(tile_row), query, query < job.rows);
    }
    find_deltas<Output, OutputGradient, Delta>(p, job, of_rows);
    float acc[PADDED<Streamed0> / 2]{}, dv_acc[PADDED<Streamed1> / 2]{};
    RowAmax amax;
    bool is_due = false;  // whether there is a previous step, whose term of dQ is still to come
    do {
      float products[SCORES], d_scores[SCORES]{}, probabilities[SCORES];
      DqTerm dq(mainloop);
      dq.start(resident, is_due);
      const u32 first = mainloop.take<STREAMED0>(), second = mainloop.take<STREAMED1>();
      mainloop.start_scores<Streamed0>(products, resident, first);
      if (is_due) dq.take();
      dq.await<1>();
      if (is_due) dq.put(p, job);
      if (HAS_GRADIENT) mainloop.start_scores<Streamed1>(d_scores, resident + RESIDENT1_OFFSET, second);
      if (is_due) dq.release();
      is_due = true;
      const Mask mask(p, job);
      const Dropout dropout(p, job);
      const u32 of_columns = IS_TRANSPOSED ? mainloop.take<STATISTICS>() + 8 * first_column() : 0;
      const u32 tiles = has_staged_tiles(job) ? mainloop.take<STAGED_TILES>() : 0;
      const auto statistic = [&](int which, int i) {  // the log-sum-exp, or the delta
        if (!IS_TRANSPOSED) return of_rows[half_of(i)][which];
        return read<Vec<float, 4>>(shared(of_columns + 4 * (which * TILE_COLUMNS + i / 8 * 16)))[i / 4 % 2 * 2 + i % 2];
      };

      mainloop.await<HAS_GRADIENT && !HAS_DERIVATIVE>(products);
      if (HAS_DERIVATIVE) mainloop.await<0>(d_scores);
#pragma unroll
      for (int i = 0; i < SCORES; ++i) probabilities[i] = products[i];
      modify(p, job, probabilities, tiles);
      if (has_staged_tiles(job) && !HAS_DERIVATIVE) mainloop.release<STAGED_TILES>();
      if (!HAS_DERIVATIVE) mask.apply(p, job, probabilities, -infinity());
      if (is_moderate(job)) {
#pragma unroll
        for (int i = 0; i < SCORES; ++i)
          probabilities[i] = probabilities[i] * (job.score_unit(p) * LOG2_E) -
                             (STATS_UNIT == 1 ? multiply(statistic(0, i), LOG2_E) : statistic(0, i));
      } else {
#pragma unroll
        for (int i = 0; i < SCORES; ++i) probabilities[i] = (probabilities[i] - statistic(0, i)) * LOG2_E;
      }
#pragma unroll
      for (int i = 0; i < SCORES; ++i) probabilities[i] = rough_exp2(probabilities[i]);

      const auto find_gradient = [&] {
        if (HAS_GRADIENT && !HAS_DERIVATIVE) mainloop.await<HAS_DV && !IS_DS_FIRST>(d_scores);
        if (!HAS_DV) mainloop.release<STREAMED1>();
        if (!ADDS_DQ) mainloop.release<RESIDENT>(job.is_last_step());
        dropout.apply(p, job, d_scores);
#pragma unroll
        for (int i = 0; i < SCORES; ++i) d_scores[i] = probabilities[i] * (d_scores[i] * keeping - statistic(1, i));
        if (HAS_DERIVATIVE)
          each_score<true>(
              p, job, [&](int i, const auto& site) { d_scores[i] = gradient(site, products[i], d_scores[i]); }, tiles);
        if (IS_TRANSPOSED) mainloop.release<STATISTICS>();
        if (has_staged_tiles(job) && HAS_DERIVATIVE) mainloop.release<STAGED_TILES>();
        // A derivative shares work with the scores, so no mask comes between them.
        if (HAS_DERIVATIVE) mask.apply(p, job, d_scores, 0), mask.apply(p, job, probabilities, 0);
      };
      if (IS_DS_FIRST) find_gradient();
      float kept[SCORES];
#pragma unroll
      for (int i = 0; i < SCORES; ++i) kept[i] = probabilities[i];
      dropout.apply(p, job, kept);
      OperandA ds;
      if (IS_DS_FIRST) ds = as_operand<Gradient>(d_scores, ds_scale), dq.store_ds(ds);
      if (HAS_DV) mainloop.start_accumulate<Streamed1>(dv_acc, as_operand<Weight>(kept, weight_scale), second);
      if (!IS_DS_FIRST) find_gradient(), ds = as_operand<Gradient>(d_scores, ds_scale), dq.store_ds(ds);
      amax.include(d_scores);
#pragma unroll
      for (int i = 0; i < SCORES && SUMS_SCORES; ++i) sums[i] += d_scores[i];
      if (HAS_OUT) mainloop.start_accumulate<Streamed0>(acc, ds, first), dq.share_ds(), mainloop.await<0>(acc);
      if (HAS_DV) mainloop.await<0>(dv_acc), mainloop.release<STREAMED1>();
      mainloop.release<STREAMED0>();
    } while (job.next_step(p));
    DqTerm dq(mainloop);
    if (ADDS_DQ) dq.start(resident, true), dq.await<0>(), mainloop.release<RESIDENT>();
    if (SUMS_SCORES && job.ends_sum(p)) put_scores<ScoreGradient>(p, job, sums), clear(sums);
    put_rows<Out>(p, job, mainloop.warp, acc, gradient_factors(p), mainloop.staging());
    put_rows<OutSecond>(p, job, mainloop.warp, dv_acc, {keeping, keeping}, mainloop.staging());
    amax.put(p, job, mainloop.warp, {gradient_scale(p), gradient_scale(p)});
    dq.take(), dq.put(p, job), dq.release();  // last, as the buffer is still busy with the term before
  }
}
