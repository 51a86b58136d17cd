// Rounding and clamping in the forms that compilers vectorize.
#pragma once
#include "support.h"

// Adding and removing this rounds a float below 2^22 to an integer, with ties to even.
constexpr float kRounder = 0x1.8p23f;

INLINE float rounded(float value) { return (value + kRounder) - kRounder; }
INLINE float nan_to_zero(float value) { return value == value ? value : 0.f; }

INLINE float clamped(float value, float low, float high) {
  value = value < low ? low : value;
  return value > high ? high : value;
}

// The code of a nested weight's value, given its row's scale and its group's pair.
INLINE float nested_code(float value, float scale, int16_t pair) {
  return rounded(clamped(nan_to_zero((value / scale - float(pair >> 8)) / float(pair & 255)), 0, 15));
}

INLINE void pack_nibbles(const float* __restrict codes, i64 bytes, uint8_t* __restrict out) {
  for (i64 i = 0; i < bytes; i++) out[i] = uint8_t(int32_t(codes[2 * i] + 16 * codes[2 * i + 1]));
}

// For a value below 2^22. Once the rounder is added, the floats order as their bits do.
INLINE float rounded_within(float value, float low, float high) {
  int32_t bits = bits_of(value + kRounder), lowest = bits_of(low + kRounder), highest = bits_of(high + kRounder);
  return float_of(std::min(std::max(bits, lowest), highest)) - kRounder;
}
