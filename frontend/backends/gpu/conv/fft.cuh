// Fourier transforms of real tiles with up to three axes. A thread block holds PLANES tiles in shared memory.
//
//   IS_FORWARD alone   loads a tile, and stores its spectrum.
//   IS_INVERSE alone   loads a spectrum, and runs the epilogue on its tile.
//   Both               convolves a tile without storing its spectrum.
// Before an inverse, conj(A) * B is summed over K, where the tile's own spectrum may stand for A. With no B it is just A.
//
// The first axis is folded: cells m and m + HALF make the number (x[m] + i x[m + HALF]) exp(i pi m / 2 HALF). That halves
// the work, and needs no step that pairs frequencies. The convolution then changes sign where it wraps around that axis,
// but only zeros wrap into the outputs that are kept.
//
// A pass does butterflies of one radix in registers, along one axis. The inverse of a conjugate spectrum is the same
// passes in reverse, so the frequencies stay in scrambled order. The first pass of each direction works on global memory,
// and so does the last.
//
// Expects Real, THREADS, BLOCKS_PER_SM, SMEM_BYTES, PLANES, IS_FORWARD, IS_INVERSE, HAS_FACTOR, IS_SCALED, p.planes, p.k,
//   SIZES, LIMITS      a tile's cells along each axis; and how many are loaded, or stored if IS_INVERSE
//   RADICES            of the passes, from the first axis to the last
//   Tile, epilogue()   the tiles that are loaded and stored, indexed by (plane, cell, cell, cell)
//   A, B, Spectrum     the spectra that are loaded and stored, indexed by (plane, 0, 2 * frequency, k)
//   X, W               the convolution's operands, indexed by (plane, 0, the tile's output, term); see plain_sum.cuh
#include "dft.cuh"

DEVICE constexpr u32 size_of(int axis) { constexpr u32 all[] = SIZES; return all[axis]; }
DEVICE constexpr u32 limit_of(int axis) { constexpr u32 all[] = LIMITS; return all[axis]; }
DEVICE constexpr u32 radix_of(int pass) { constexpr u32 all[] = RADICES; return all[pass]; }

constexpr u32 HALF = size_of(0) / 2, POINTS = HALF * size_of(1) * size_of(2);

// The distance between the points of one butterfly.
DEVICE constexpr u32 stride_of(int pass) { return (pass ? stride_of(pass - 1) : POINTS) / radix_of(pass); }
DEVICE constexpr int last_pass(int pass = 0) { return stride_of(pass) == 1 ? pass : last_pass(pass + 1); }

// In the last pass each thread has adjacent points. A gap after them makes their number odd, which avoids bank conflicts.
constexpr u32 LAST_RADIX = radix_of(last_pass());
DEVICE constexpr u32 padded(u32 point) { return point + (LAST_RADIX % 2 ? 0 : point / LAST_RADIX); }
static_assert(SMEM_BYTES == padded(PLANES * POINTS) * sizeof(Complex), "fft_tiles.py lays out shared memory differently");

template <int PASS> struct Butterfly {
  static constexpr u32 RADIX = radix_of(PASS), STRIDE = stride_of(PASS), COUNT = POINTS / RADIX;
  // The distance between neighbours along this pass's axis.
  static constexpr u32 STEP = STRIDE >= POINTS / HALF ? POINTS / HALF : STRIDE >= size_of(2) ? size_of(2) : 1;
  using Points = Vec<Complex, RADIX>;

  const Params& p;
  u32 number;  // in the thread block
  Index plane;

  template <class Visit> static DEVICE void each(const Params& p, Visit visit) {
#pragma unroll 1
    for (u32 number = thread_index(); number < PLANES * COUNT; number += THREADS) {
      const Index plane = Index(block_index()) * PLANES + (PLANES > 1 ? number / COUNT : 0);
      if (PLANES == 1 || plane < p.planes) visit(Butterfly{p, number, plane});
    }
  }

  DEVICE char* in_shared(u32 j) const {
    return shared((padded(number / STRIDE * STRIDE * RADIX + number % STRIDE) + padded(j * STRIDE)) * sizeof(Complex));
  }
  DEVICE Points from_shared() const {
    Points x;
#pragma unroll
    for (u32 j = 0; j < RADIX; ++j) x[j] = read<Complex>(in_shared(j));
    return x;
  }
  DEVICE void to_shared(const Points& x) const {
#pragma unroll
    for (u32 j = 0; j < RADIX; ++j) write(in_shared(j), x[j]);
  }

  // In the first pass: the cell of point j's real part, or from RADIX on, that of an imaginary part.
  DEVICE Point cell(u32 j) const {
    const u32 inner = number % STRIDE % STEP;
    return {plane, Index(number % STRIDE / STEP + j * (STRIDE / STEP)), Index(inner / size_of(2)), Index(inner % size_of(2))};
  }
  static DEVICE bool is_used(const Point& at) {
    return within(at[1], limit_of(0)) && within(at[2], limit_of(1)) && within(at[3], limit_of(2));
  }

  // In the last pass: where point j lies in a stored spectrum.
  DEVICE Point frequency(u32 j, Index k = 0) const { return {plane, 0, Index(2 * (number % COUNT + j * COUNT)), k}; }

  // The fold's factors split into these constants, and one for the whole butterfly that joins the twiddles.
  static DEVICE Points twisted(Points x) {
    constexpr Roots<4 * RADIX, RADIX> roots;
#pragma unroll
    for (u32 j = 1; j < RADIX; ++j) x[j] = x[j] * roots.items[j];
    return x;
  }

  // The twiddles are powers of one root. They advance in leaps, as a long chain of products would lose accuracy.
  DEVICE Points twiddled(Points x) const {
    if constexpr (STRIDE > STEP) {
      constexpr u32 LEAP = 4;
      const Real turns = Real(number % STRIDE / STEP) * Real(-1.0 * STEP / (STRIDE * RADIX));
      const Complex root = turned(turns), leap = turned(turns * LEAP);
      Complex start = turned(turns / -4), factor;
#pragma unroll
      for (u32 j = 0; j < RADIX; ++j) {
        if (PASS > 0 && j == 0) continue;
        if (j % LEAP) factor = PASS > 0 && j == 1 ? root : factor * root;
        else factor = start = j == 0 ? start : PASS > 0 && j == LEAP ? leap : start * leap;
        x[j] = x[j] * factor;
      }
    }
    return x;
  }
};

#if IS_FORWARD
template <int PASS> DEVICE auto forward(const Butterfly<PASS>& it) {
  if constexpr (PASS > 0) {
    return it.twiddled(dft(it.from_shared()));
  } else {
    const auto at = [&](u32 j) { return cast<Real>(load<Tile, 1>(it.p, it.cell(j), IS_INVERSE || it.is_used(it.cell(j)))[0]); };
    Vec<Complex, radix_of(0)> x;
#pragma unroll
    for (u32 j = 0; j < it.RADIX; ++j) x[j] = {at(j), at(j + it.RADIX)};
    return it.twiddled(dft(it.twisted(x)));
  }
}
#endif

#if IS_INVERSE
#include "plain_sum.cuh"

DEVICE void finish(const Butterfly<0>& it, const Vec<Complex, radix_of(0)>& x) {
  const auto result = [&](u32 j) { return j < it.RADIX ? x[j].re : -x[j - it.RADIX].im; };
  Real total = 0;
#pragma unroll
  for (u32 j = 0; j < 2 * it.RADIX; ++j)
    if (j * (HALF / it.RADIX) < limit_of(0)) total += result(j);
  if (is_finite(total)) {
#pragma unroll
    for (u32 j = 0; j < 2 * it.RADIX; ++j) epilogue(Memory<1>{it.p, it.cell(j), it.is_used(it.cell(j))}, Vec<Real, 1>{result(j)});
    return;
  }
#pragma unroll 1
  for (u32 j = 0; j < 2 * it.RADIX; ++j) {
    const Point at = it.cell(j), output{it.plane, 0, Index((at[1] * limit_of(1) + at[2]) * limit_of(2) + at[3]), 0};
    if (it.is_used(at)) epilogue(Memory<1>{it.p, at}, plain_sum<Real>(it.p, output));
  }
}

template <int PASS> DEVICE void backward(const Butterfly<PASS>& it, const Vec<Complex, radix_of(PASS)>& x) {
  if constexpr (PASS > 0) it.to_shared(dft(it.twiddled(x)));
  else finish(it, it.twisted(dft(it.twiddled(x))));
}
#endif

// What happens between the two directions, to the points of the last pass.
template <int PASS> DEVICE void turn_around(const Butterfly<PASS>& it) {
  const Params& p = it.p;
#if IS_FORWARD
  auto x = forward(it);
#pragma unroll
  for (u32 j = 0; j < it.RADIX; ++j) {
#if IS_INVERSE
    x[j] = conjugate(x[j]) * load_complex<B>(p, it.frequency(j));
#else
    constexpr Real SCALE = IS_SCALED ? 1.0 / POINTS : 1;
    store_complex<Spectrum>(p, it.frequency(j), {x[j].re * SCALE, x[j].im * SCALE});
#endif
  }
#elif HAS_FACTOR
  Vec<Complex, radix_of(PASS)> x{};
#pragma unroll 1
  for (Index k = 0; k < p.k; ++k)
#pragma unroll
    for (u32 j = 0; j < it.RADIX; ++j)
      x[j] = multiply_add(conjugate(load_complex<A>(p, it.frequency(j, k))), load_complex<B>(p, it.frequency(j, k)), x[j]);
#else
  Vec<Complex, radix_of(PASS)> x;
#pragma unroll
  for (u32 j = 0; j < it.RADIX; ++j) x[j] = load_complex<A>(p, it.frequency(j));
#endif
#if IS_INVERSE
  backward(it, x);
#endif
}

template <int PASS> DEVICE void run_from(const Params& p) {
  if constexpr (PASS == last_pass()) {
    Butterfly<PASS>::each(p, [](const auto& it) { turn_around(it); });
  } else {
#if IS_FORWARD
    Butterfly<PASS>::each(p, [](const auto& it) { it.to_shared(forward(it)); });
    sync_block();
#endif
    run_from<PASS + 1>(p);
#if IS_INVERSE
    sync_block();
    Butterfly<PASS>::each(p, [](const auto& it) { backward(it, it.from_shared()); });
#endif
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) {
  await_previous_kernel();
  run_from<0>(p);
}
