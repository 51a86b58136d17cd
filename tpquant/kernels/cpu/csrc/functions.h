// Arithmetic whose result for an element or a row does not depend on where that lies, nor on the instruction set.
// It is plain loops with no fused or reordered step, which the compiler vectorizes.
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

// The largest value. It passes over NaN, which then spoils the sum that follows.
INLINE float largest(const float* x, i64 count, float peak = -INFINITY) {
#pragma omp simd reduction(max : peak)
  for (i64 i = 0; i < count; i++) peak = x[i] > peak ? x[i] : peak;
  return peak;
}
