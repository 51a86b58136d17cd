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

// For a value below 2^22. Once the rounder is added, the floats order as their bits do.
INLINE float rounded_within(float value, float low, float high) {
  int32_t bits = bits_of(value + kRounder), lowest = bits_of(low + kRounder), highest = bits_of(high + kRounder);
  return float_of(std::min(std::max(bits, lowest), highest)) - kRounder;
}
