// Arithmetic whose result for an element or a row does not depend on where that lies, nor on the instruction set.
// It is plain loops, which the compiler vectorizes but neither fuses nor reorders.
#pragma once
#include "support.h"

// exp(x) for x <= 0, to about an ulp.
INLINE float exp_negative(float x) {
  float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f, series = 1.f / 5040;
  series = (series * r + 1.f / 720) * r + 1.f / 120;
  series = (series * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
  return x < -87.f ? 0.f : series * float_of((bits_of(shifted) + 127) << 23);
}

INLINE float sigmoid(float x) {
  float small = exp_negative(-__builtin_fabsf(x));
  return (x < 0 ? small : 1.f) / (1.f + small);
}

INLINE float soft_cap(float x, float cap) {
  float small = exp_negative(-2.f * __builtin_fabsf(x / cap));
  return __builtin_copysignf(cap * ((1.f - small) / (1.f + small)), x);
}

// The sum of term(i). Term i goes to lane i % 16 whatever the vector width, and the lanes then add as a tree.
template <typename Term>
INLINE float ordered_sum(i64 count, Term term) {
  constexpr int kSums = 16;
  float lanes[kSums] = {};
  i64 i = 0;
  for (; i + kSums <= count; i += kSums) {
#pragma omp simd
    for (int lane = 0; lane < kSums; lane++) lanes[lane] += term(i + lane);
  }
  for (int lane = 0; i + lane < count; lane++) lanes[lane] += term(i + lane);
  UNROLL for (int half = kSums / 2; half; half /= 2) {
    UNROLL for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

INLINE uint64_t bits_of_double(double value) {
  uint64_t bits;
  memcpy(&bits, &value, 8);
  return bits;
}

INLINE double double_of(uint64_t bits) {
  double value;
  memcpy(&value, &bits, 8);
  return value;
}

// The sum of the values, each rounded to a unit of 2^-40 of the largest. They add as integers, so in any order.
inline double order_free_sum(const float* x, i64 count) {
  constexpr i64 kPart = 1 << 20;  // so many terms cannot overflow
  i64 exponent = peak_bits(x, count) >> 23, high = 0, low = 0;
  if (exponent == 255) {  // infinities and NaN decide
    double total = 0;
    for (i64 i = 0; i < count; i++) total += x[i];
    return total;
  }
  // Adding `magic` rounds a term to the unit, and leaves the number of units in the low bits.
  double unit = double_of(uint64_t(exponent - 127 - 40 + 1023) << 52), magic = unit * 0x1.8p52;
  for (i64 done = 0; done < count; done += kPart) {
    i64 size = std::min(kPart, count - done);
    uint64_t units = 0 - size * bits_of_double(magic);
    for (i64 i = 0; i < size; i++) units += bits_of_double(x[done + i] + magic);
    high += i64(units) >> 32, low += units & 0xffffffff;
  }
  return (high * 0x1p32 + low) * unit;
}

// Functions in double, to 30 bits or more, so that a float result is almost always the nearest one.
namespace precise {

// The coefficients start with that of the highest power.
template <int N>
INLINE double polynomial(double x, const double (&coefficients)[N]) {
  double value = coefficients[0];
  UNROLL for (int i = 1; i < N; i++) value = __builtin_fma(value, x, coefficients[i]);
  return value;
}

// exp(x) - less. Past 200 in size, which is far outside float's range, x counts as 200.
INLINE double exp(double x, double less = 0) {
  x = x > 200 ? 200 : x;
  x = x < -200 ? -200 : x;
  double shifted = __builtin_fma(x, M_LOG2E, 0x1.8p52 + 1023), n = shifted - (0x1.8p52 + 1023);
  double r = __builtin_fma(n, -M_LN2, x), power = double_of(bits_of_double(shifted) << 52);
  double series = polynomial(r, {1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1.});
  return __builtin_fma(power * r, series, power - less);
}

INLINE double log(double x) {
  // x is m * 2^n, with m between the roots of 1/2 and 2, and log(m) is 2 atanh(s).
  uint64_t bits = bits_of_double(x), exponent = (bits + bits_of_double(1.) - bits_of_double(M_SQRT1_2)) >> 52;
  double m = double_of(bits - ((exponent - 1023) << 52)), s = (m - 1) / (m + 1);
  double n = double_of(exponent | bits_of_double(0x1p52)) - (0x1p52 + 1023);
  double value = __builtin_fma(n, M_LN2, s * polynomial(s * s, {2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2.}));
  value = x < INFINITY ? value : x;
  value = x == 0 ? -INFINITY : value;
  return x < 0 ? NAN : value;
}

INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

INLINE double tanh(double x) {
  double excess = exp(2 * __builtin_fabs(x), 1);
  return __builtin_copysign(excess / (excess + 2), x);
}

INLINE double softplus(double x) {
  double power = exp(x), value = log(1 + power);
  value = power < 0x1p-27 ? power : value;
  return x > 20 ? x : value;
}

INLINE double gelu(double x) {
  // The normal distribution's tail is exp(-x^2 / 2) t P(t). P interpolates it at Chebyshev points, for |x| up to 20.
  double size = __builtin_fabs(x), t = 4 / (4 + size);
  double tail = exp(-0.5 * x * x) * t *
                polynomial(t, {-0.00801539824097, 0.0405537132286, -0.0647506074818, 0.00975263399769, 0.0486906072239,
                               -0.0310897783232, 0.0781050627906, 0.0497768360146, 0.0845062984905, 0.0929515739383,
                               0.0997854582594, 0.0997336000326});
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace precise

// The largest value. It passes over NaN, which then spoils the sum that follows.
INLINE float largest(const float* x, i64 count, float peak = -INFINITY) {
#pragma omp simd reduction(max : peak)
  for (i64 i = 0; i < count; i++) peak = x[i] > peak ? x[i] : peak;
  return peak;
}
