// The forward pass: the softmax of Q times First (K), computed as the steps go, times Second (V).
#pragma once

using Sums = float[PADDED<Second> / 2];

DEVICE float across_row(float x, auto merge) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) x = merge(x, reinterpret<float>(shuffle(reinterpret<u32>(x), thread_index() % 32 ^ bit)));
  return x;
}

template <class T> DEVICE void put_stats(const Params& p, const Corner& corner, int line, float log_total) {
  if constexpr (!same<T, void>)
    if (const int batch = corner.result_batch(p); first_column() == 0 && u32(corner.position(line)) < u32(T::rows(p, batch)))
      *T::row(p, batch, corner.head_of(line), corner.position(line)) = cast<typename T::Type>(log_total);
}

struct Softmax {
  Vec<float, 2> peak, total;  // the four threads of a row each have a part of its total

  DEVICE void start(const Params& p, const Job& job, int warp) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = job.split ? -infinity() : sink(p, job.batch, job.head_of(line_of(warp, half))) * (1 / PEAK_UNIT);
      total[half] = peak[half] == -infinity() ? 0 : 0.25f;
    }
  }

  // Turns products into weights, and returns the factors by which the earlier ones shrink.
  DEVICE Vec<float, 2> step(const Params& p, const Job& job, int warp, float (&scores)[SCORES]) {
    each_score(job, warp, [&](int i, const Point& at, bool is_visible) {
      const float modified = IS_PLAIN ? scores[i] : score(Memory<1>{p, at, is_visible}, scores[i]);
      scores[i] = is_visible ? modified : -infinity();
    });
    Vec<float, 4> partial{scores[0], scores[1], scores[2], scores[3]};  // two chains for each row
#pragma unroll
    for (int i = 4; i < SCORES; ++i) partial[i % 4] = maximum(partial[i % 4], scores[i]);
    Vec<float, 2> base, shrink;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float best = across_row(maximum(partial[2 * half], partial[2 * half + 1]), [](float a, float b) { return maximum(a, b); });
      const float before = peak[half];
      peak[half] = maximum(before, multiply(best, EARLY));
      base[half] = peak[half] == -infinity() ? 0 : peak[half];
      shrink[half] = rough_exp2((before - base[half]) * LATE);
    }
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      scores[i] = weight(scores[i], base[half_of(i)]);
      partial[i % 4] = i < 4 ? scores[i] : partial[i % 4] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) total[half] = total[half] * shrink[half] + (partial[2 * half] + partial[2 * half + 1]);
    if (HAS_DROPOUT)
      each_score(job, warp, [&](int i, const Point& at, bool is_visible) { scores[i] *= keep(Memory<1>{p, at, is_visible}); });
    return shrink;
  }

  DEVICE void finish(const Params& p, const Corner& corner, const auto& tiles, const Sums& sums) const {
    Vec<float, 2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float whole = across_row(total[half], [](float a, float b) { return a + b; });
      factors[half] = whole == 0 ? 0 : rough_reciprocal(whole);
      put_stats<Stats>(p, corner, line_of(tiles.warp, half), peak[half] * PEAK_UNIT + log(whole));
    }
    put_rows<Out>(p, corner, tiles.warp, sums, factors, tiles.staging());
  }
};

DEVICE void rescale(Sums& sums, const Vec<float, 2>& factors) {
  if (SKIPS_RESCALE && !any_lane(factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
  for (int i = 0; i < PADDED<Second> / 2; ++i) sums[i] *= factors[half_of(i)];
}

DEVICE Vec<float, 2> weigh(const Params& p, Tiles& tiles, const Job& job, Softmax& softmax, float (&scores)[SCORES]) {
  tiles.release<FIRST>();
  if (job.is_last_step()) tiles.release<OWN>();
  return softmax.step(p, job, tiles.warp, scores);
}

DEVICE void one_step_at_a_time(const Params& p, Tiles& tiles) {
  for (Job job; job.next(p);) {
    const u32 queries = tiles.begin(job);
    Softmax softmax;
    softmax.start(p, job, tiles.warp);
    Sums sums{};
    do {
      float scores[SCORES];
      tiles.start_scores<First>(scores, queries, tiles.take<FIRST>());
      tiles.await<0>(scores);
      rescale(sums, weigh(p, tiles, job, softmax, scores));
      tiles.start_sums<Second>(sums, as_weights(scores), tiles.take<SECOND>());
      tiles.await<0>(sums), tiles.release<SECOND>();
    } while (job.next_step());
    softmax.finish(p, job, tiles, sums);
  }
}

// Each step's softmax runs while the tensor cores sum the step before, even if that belongs to the job before.
DEVICE void overlapping_steps(const Params& p, Tiles& tiles) {
  Job job;
  Softmax softmax, finished;
  Corner corner;
  Sums sums{};
  float scores[SCORES];

  job.next(p);
  u32 queries = tiles.begin(job);
  softmax.start(p, job, tiles.warp);
  tiles.start_scores<First>(scores, queries, tiles.take<FIRST>());
  tiles.await<0>(scores), weigh(p, tiles, job, softmax, scores);
  while (true) {
    const Weights weights = as_weights(scores);
    const bool is_new = !job.next_step();
    if (is_new) {
      corner = job, finished = softmax;
      if (!job.next(p)) break;
      queries = tiles.begin(job), softmax.start(p, job, tiles.warp);
    }
    const u32 keys = tiles.take<FIRST>(), values = tiles.take<SECOND>();
    tiles.await_turn();
    tiles.start_scores<First>(scores, queries, keys);
    tiles.start_sums<Second>(sums, weights, values);
    tiles.pass_turn();
    tiles.await<1>(scores);
    const auto shrink = weigh(p, tiles, job, softmax, scores);
    // With one wait before the branch, the assembler would move that ahead of the softmax.
    if (is_new) {
      tiles.await<0>(sums), tiles.release<SECOND>();
      finished.finish(p, corner, tiles, sums), clear(sums);
    } else {
      tiles.await<1>(scores), tiles.await<0>(sums), tiles.release<SECOND>();
      rescale(sums, shrink);
    }
  }
  tiles.start_sums<Second>(sums, as_weights(scores), tiles.take<SECOND>());
  tiles.await<0>(sums);
  finished.finish(p, corner, tiles, sums);
}

DEVICE void compute(const Params& p, Tiles& tiles) {
  if constexpr (OVERLAPS) overlapping_steps(p, tiles);
  else one_step_at_a_time(p, tiles);
}
