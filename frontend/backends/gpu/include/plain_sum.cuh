// One output of a convolution as a plain sum of products. A transform spreads an infinity or a NaN over its whole tile,
// so the kernels that use one recompute in this way each output that is not finite.
//
// Expects the operands X and W, and p.terms, which is the extent of K.

template <class Sum> DEVICE bool is_finite(Sum x) { return fabs(x) < infinity(); }

template <class Sum> DEVICE Vec<Sum, 1> plain_sum(const Params& p, Point at) {
  Sum sum = 0;
#pragma unroll 1
  for (at[K] = 0; at[K] < p.terms && sum == sum; ++at[K])
    sum += cast<Sum>(load<X, 1>(p, at)[0]) * cast<Sum>(load<W, 1>(p, at)[0]);
  return {sum};
}
