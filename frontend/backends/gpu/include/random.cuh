// Uniform or normal random numbers for the elements of a site's vector; see ops/rng.py.
//
// Counter is a tensor without memory (see access.cuh), whose offset is an element's row-major index. One Philox block
// gives four numbers, so one call serves up to Counter::VECTOR adjacent elements.
#pragma once

#include "philox.cuh"

template <class Counter, bool IS_NORMAL> struct Random {
  Vec<float, 4> block;
  int first;  // the word that the latest piece starts with

  // The number for element i of the site. The calls go in order of i.
  template <class Site> DEVICE float next(const Site& site, int i, i64 seed, i64 offset) {
    constexpr int PIECE = smaller(Site::WIDTH, Counter::VECTOR);
    static_assert(4 % PIECE == 0);
    if (i % PIECE == 0) {
      Point at = site.at;
      at[Counter::ALONG] += i;
      const Unsigned element = locate<Counter>(site.p, at).offset;
      block = distributed(philox(seed, element / 4, offset));
      first = element % 4 / PIECE * PIECE;
    }
    return pick(block, first + i % PIECE);
  }

  // The Box-Muller transform, if IS_NORMAL.
  static DEVICE Vec<float, 4> distributed(Vec<float, 4> numbers) {
#pragma unroll
    for (int i = 0; IS_NORMAL && i < 4; i += 2) {
      const float radius = sqrt(-2 * log1p(-numbers[i])), turn = 2 * numbers[i + 1];
      numbers[i] = radius * cospif(turn), numbers[i + 1] = radius * sinpif(turn);
    }
    return numbers;
  }
};
