// One pass of a stable merge sort along K, which merges each WAYS sorted runs of p.run keys A, and keeps the first p.kept
// of each merged run. A thread moves one of the p.length keys to its rank, found by a binary search in each run.
// B holds the keys' original indices, unless IS_FIRST. NaN is the greatest key.
// Expects IS_DESCENDING; Counter, whose offset is the key's position; and the names in elementwise.cuh.
#include "elementwise.cuh"

static_assert(WIDEST == 1, "a thread has one key");

DEVICE bool is_less(Accumulator a, Accumulator b) { return a < b || (b != b && a == a); }
DEVICE bool precedes(Accumulator a, Accumulator b) { return IS_DESCENDING ? is_less(b, a) : is_less(a, b); }

DEVICE Accumulator key_at(const Params& p, Point at, Index position) {
  at[K] = position;
  return cast<Accumulator>(load<A, 1>(p, at)[0]);
}

template <int WIDTH> DEVICE void compute(const Params& p, Point at) {
  const Index position = locate<Counter>(p, at).offset, merged = quotient(position, p.run) / WAYS;
  const Index first = merged * WAYS * p.run, last = first + Index(smaller<i64>(i64(WAYS) * p.run, p.length - first));
  const Accumulator key = key_at(p, at, position);
  // Equal keys keep their order.
  const auto is_ahead = [&](Index other) {
    const Accumulator rival = key_at(p, at, other);
    return other < position ? !precedes(key, rival) : precedes(rival, key);
  };

  Index rank = 0;
  if (IS_FIRST) {  // each run is one key
#pragma unroll 8
    for (Index other = first; other < last; ++other) rank += is_ahead(other);
  } else {
    // The searches advance together, so that their loads overlap. In its own run, a key finds its own place.
    Index ahead[WAYS]{}, step = 1;
    while (step <= p.run / 2) step *= 2;
    for (; step && rank < p.kept; step /= 2)
#pragma unroll
      for (int way = 0; way < WAYS; ++way) {
        const i64 probe = first + i64(way) * p.run + ahead[way] + step - 1;
        if (is_ahead(step <= p.run - ahead[way] && probe < last ? Index(probe) : position)) ahead[way] += step, rank += step;
      }
  }
  if (rank >= p.kept) return;

  at[K] = position;
  const Vec<int, 1> index{IS_FIRST ? int(position) : cast<int>(load<B, 1>(p, at)[0])};
  at[K] = merged * p.kept + rank;
  epilogue(Memory<1>{p, at}, Vec<Accumulator, 1>{key}, index);
}
