// Dynamic quantization of one token. It gives the bits of casts.py.
#pragma once
#include "support.h"

// The scale for a group of values: infinity if one of them is not finite, which makes the token NaN.
inline float scale_for(const float* x, i64 count, const Spec& spec) {
  int32_t peak = peak_bits(x, count);
  if (peak >= 0x7f800000) return INFINITY;
  if (spec.static_scale) return spec.static_scale;
  const Element& element = spec.activations;
  if (spec.rule == kFloorScale) return from_e8m0(std::max<i64>((peak >> 23) - element.max_exponent, 0));
  float scale = float_of(peak) / element.largest;
  if (spec.rule == kFloatScale) return std::max(scale, 0x1p-126f);
  return from_e8m0(scale <= 0x1p-127f ? 0 : (bits_of(scale) + 0x7fffff) >> 23);
}

// Replaces each value with its code.
inline void encode(float* x, i64 count, float scale, Element element) {
  if (scale == INFINITY) return (void)std::fill_n(x, count, 0.f);
  for (i64 i = 0; i < count; i++) x[i] = std::min(std::max(x[i] / scale, -element.largest), element.largest);
  // Adding and removing a large number rounds to its last place, with ties to even.
  if (!element.mantissa_bits) {
    for (i64 i = 0; i < count; i++) x[i] = (x[i] + 0x1.8p23f) - 0x1.8p23f;
    return;
  }
  int32_t smallest = (127 + element.min_exponent) << 23, lift = ((23 - element.mantissa_bits) << 23) + 0x400000;
  for (i64 i = 0; i < count; i++) {
    float large = float_of(std::max(int32_t(bits_of(x[i]) & 0x7f800000), smallest) + lift);
    x[i] = (x[i] + large) - large;
  }
}

// Writes the codes of a token that has one scale and integer codes, and returns the scale. It rounds as `encode` does.
template <typename Code>
float encode_integers(const LinearCall& call, i64 token, const float* __restrict x, Code* __restrict codes) {
  i64 count = call.width;
  float scale = call.x_scales ? call.x_scales[token] : scale_for(x, count, call.weight.spec);
  float largest = call.weight.spec.activations.largest;
  if (scale == INFINITY) return std::fill_n(codes, count, 0), scale;
  for (i64 i = 0; i < count; i++)
    codes[i] = Code(bits_of(std::min(std::max(x[i] / scale, -largest), largest) + 0x1.8p23f));
  return scale;
}

template <typename Code>
i64 sum_of(const Code* codes, i64 count) {
  i64 sum = 0;
  for (i64 i = 0; i < count; i++) sum += codes[i];
  return sum;
}
