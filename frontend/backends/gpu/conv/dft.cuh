// Complex numbers, and the discrete Fourier transform of a few that one thread holds. Expects the type Real.

struct Complex { Real re, im; };

DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
DEVICE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
DEVICE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
DEVICE Complex conjugate(Complex a) { return {a.re, -a.im}; }

// sum + a * b, in four FMAs.
DEVICE Complex multiply_add(Complex a, Complex b, Complex sum) {
  return {sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re};
}

template <class T> DEVICE Complex load_complex(const Params& p, const Point& at, bool is_wanted = true) {
  return reinterpret<Complex>(load<T, 2>(p, at, is_wanted));
}

template <class T> DEVICE void store_complex(const Params& p, const Point& at, Complex value, bool is_wanted = true) {
  store<T>(p, at, reinterpret<Vec<Real, 2>>(value), is_wanted);
}

// exp(2 pi i turns)
DEVICE Complex turned(float turns) {
  float sine, cosine;
  sincospif(2 * turns, &sine, &cosine);
  return {cosine, sine};
}
DEVICE Complex turned(double turns) {
  double sine, cosine;
  sincospi(2 * turns, &sine, &cosine);
  return {Real(cosine), Real(sine)};
}

// exp(2 pi i k / N) for each k below COUNT, by its power series, so that the compiler knows them.
template <int N, int COUNT> struct Roots {
  Complex items[COUNT];

  DEVICE constexpr Roots() : items{} {
    for (int k = 0; k < COUNT; ++k) {
      const double angle = 6.283185307179586477 * (2 * k > N ? k - N : k) / N;
      double sums[2]{}, term = 1;
      for (int n = 0; n < 32; term *= angle / ++n) sums[n % 2] += n % 4 < 2 ? term : -term;
      items[k] = {Real(sums[0]), Real(sums[1])};
    }
  }
};

// Result k is the sum over j of x[j] exp(-2 pi i j k / N).
template <int N> DEVICE Vec<Complex, N> dft(const Vec<Complex, N>& x) {
  constexpr Roots<N, N> roots;
  Vec<Complex, N> y;
  if constexpr (N % 2 == 0) {
    Vec<Complex, N / 2> even, odd;
#pragma unroll
    for (int j = 0; j < N / 2; ++j) even[j] = x[2 * j], odd[j] = x[2 * j + 1];
    even = dft(even), odd = dft(odd);
#pragma unroll
    for (int k = 0; k < N / 2; ++k) {
      if (k == 0 || 4 * k == N) {
        const Complex term = k == 0 ? odd[k] : Complex{odd[k].im, -odd[k].re};
        y[k] = even[k] + term, y[k + N / 2] = even[k] - term;
      } else {
        y[k] = multiply_add(odd[k], conjugate(roots.items[k]), even[k]);
        y[k + N / 2] = {2 * even[k].re - y[k].re, 2 * even[k].im - y[k].im};
      }
    }
  } else {
    // Inputs j and N - j have conjugate factors, and so have results k and N - k.
    y[0] = x[0];
#pragma unroll
    for (int k = 1; k <= N / 2; ++k) {
      Complex cosines = x[0], sines;
#pragma unroll
      for (int j = 1; j <= N / 2; ++j) {
        const Complex sum = x[j] + x[N - j], difference = x[j] - x[N - j], root = roots.items[j * k % N];
        const Complex term{root.im * difference.im, -root.im * difference.re};
        cosines = cosines + Complex{root.re * sum.re, root.re * sum.im}, sines = j == 1 ? term : sines + term;
      }
      y[0] = y[0] + (x[k] + x[N - k]), y[k] = cosines + sines, y[N - k] = cosines - sines;
    }
  }
  return y;
}
