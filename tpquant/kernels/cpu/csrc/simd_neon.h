// simd_avx2.h says what each function does. Here a vector is a pair of registers.
#pragma once
#include <arm_neon.h>

#define END_OF_KERNELS

namespace simd {

constexpr int kLanes = 8, kRegisters = 16;
struct Floats {
  float32x4_t low, high;
};
struct Shorts {
  int16x8_t low, high;
};
struct Ints {
  int32x4_t low, high;
};

INLINE Floats splat(float value) { return {vdupq_n_f32(value), vdupq_n_f32(value)}; }
INLINE Floats load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }
INLINE void store(float* p, Floats v) { vst1q_f32(p, v.low), vst1q_f32(p + 4, v.high); }
INLINE Floats add(Floats a, Floats b) { return {vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)}; }
INLINE Floats mul(Floats a, Floats b) { return {vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)}; }
INLINE Floats mul_add(Floats a, Floats b, Floats sum) {
  return {vfmaq_f32(sum.low, a.low, b.low), vfmaq_f32(sum.high, a.high, b.high)};
}

template <Dtype Type>
INLINE Floats upcast(const void* p) {
  if constexpr (Type == kI8) {
    int16x8_t codes = vmovl_s8(vld1_s8((const int8_t*)p));
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(codes))), vcvtq_f32_s32(vmovl_high_s16(codes))};
  }
  uint16x8_t halves = vld1q_u16((const uint16_t*)p);
  if constexpr (Type == kF16)
    return {vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves))), vcvt_high_f32_f16(vreinterpretq_f16_u16(halves))};
  return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves), 16)),
          vreinterpretq_f32_u32(vshll_high_n_u16(halves, 16))};
}

INLINE void totals(const Floats* v, float* out) {
  UNROLL for (int i = 0; i < 4; i++) out[i] = vaddvq_f32(vaddq_f32(v[i].low, v[i].high));
}

INLINE void load_columns(const char* p, i64 stride, Floats* out) {
  UNROLL for (int half = 0; half < 2; half++) {
    float32x4_t rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] =
        vreinterpretq_f32_u8(vld1q_u8((const uint8_t*)p + (4 * half + i) * stride));
    float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    UNROLL for (int j = 0; j < 4; j++)(half ? out[j].high : out[j].low) =
        vzipq_f32(even.val[j / 2], odd.val[j / 2]).val[j % 2];
  }
}

template <Dtype Type>
INLINE float32x4_t half_of(float32x4_t pairs, int place) {
  uint32x4_t words = vreinterpretq_u32_f32(pairs);
  if constexpr (Type == kBF16)
    return vreinterpretq_f32_u32(place ? vandq_u32(words, vdupq_n_u32(0xffff0000)) : vshlq_n_u32(words, 16));
  return vcvt_f32_f16(vreinterpret_f16_u16(place ? vshrn_n_u32(words, 16) : vmovn_u32(words)));
}
template <Dtype Type>
INLINE Floats half_of(Floats pairs, int place) {
  return {half_of<Type>(pairs.low, place), half_of<Type>(pairs.high, place)};
}

INLINE Shorts load(const int16_t* p) { return {vld1q_s16(p), vld1q_s16(p + 8)}; }
INLINE Shorts load_int8(const uint8_t* p) {
  int8x16_t bytes = vld1q_s8((const int8_t*)p);
  return {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
}
INLINE Ints zero_ints() { return {vdupq_n_s32(0), vdupq_n_s32(0)}; }

INLINE int32x4_t mul_add(int16x8_t a, int16x8_t b, int32x4_t sum) {
  return vmlal_high_s16(vmlal_s16(sum, vget_low_s16(a), vget_low_s16(b)), a, b);
}
INLINE Ints mul_add(Shorts a, Shorts b, Ints sum) {
  return {mul_add(a.low, b.low, sum.low), mul_add(a.high, b.high, sum.high)};
}

INLINE void totals(const Ints* v, i64* out) {
  UNROLL for (int i = 0; i < 4; i++) out[i] = vaddlvq_s32(vaddq_s32(v[i].low, v[i].high));
}

template <Dtype Code>
INLINE Floats decode(int16x8_t codes) {
  if constexpr (Code == kI8) {
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(codes))), vcvtq_f32_s32(vmovl_high_s16(codes))};
  } else {
    float16x8_t halves = vreinterpretq_f16_s16(Code == kE5M2 ? vshlq_n_s16(codes, 8)
                                                             : vandq_s16(vshlq_n_s16(codes, 7), vdupq_n_s16(~0x4000)));
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
  }
}

template <Dtype Code>
INLINE void decode(const uint8_t* p, Floats& low, Floats& high) {
  Shorts codes = load_int8(p);
  low = decode<Code>(codes.low);
  high = decode<Code>(codes.high);
}

template <Dtype Code>
constexpr float kGain = Code == kE4M3 ? 256.f : 1.f;

using Longs = int64x2_t;
using Table = int8x16_t;

INLINE Ints load(const int32_t* p) { return {vld1q_s32(p), vld1q_s32(p + 4)}; }
INLINE Ints load_codes(const uint8_t* p) {
  return {vreinterpretq_s32_u8(vld1q_u8(p)), vreinterpretq_s32_u8(vld1q_u8(p + 16))};
}
INLINE void store(int16_t* p, Shorts v) { vst1q_s16(p, v.low), vst1q_s16(p + 8, v.high); }
INLINE void store(int32_t* p, Ints v) { vst1q_s32(p, v.low), vst1q_s32(p + 4, v.high); }
INLINE Ints to_lanes(uint16x8_t v) {
  return {vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(v))), vreinterpretq_s32_u32(vmovl_high_u16(v))};
}
INLINE Ints to_lanes(const uint8_t* p) { return to_lanes(vmovl_u8(vld1_u8(p))); }
INLINE Ints to_lanes(const uint16_t* p) { return to_lanes(vld1q_u16(p)); }
INLINE Shorts as_shorts(Ints v) { return {vreinterpretq_s16_s32(v.low), vreinterpretq_s16_s32(v.high)}; }
INLINE Longs zero_longs() { return vdupq_n_s64(0); }

INLINE int32x4_t spread(uint8x16_t values, int32x4_t index) {
  int32x4_t bytes = vmlaq_n_s32(vdupq_n_s32(0x03020100), index, 0x04040404);
  return vreinterpretq_s32_u8(vqtbl1q_u8(values, vreinterpretq_u8_s32(bytes)));
}
INLINE Ints spread(const int32_t* p, Ints index) {
  uint8x16_t values = vld1q_u8((const uint8_t*)p);
  return {spread(values, index.low), spread(values, index.high)};
}
INLINE Floats spread(const float* p, Ints index) {
  Ints bits = spread((const int32_t*)p, index);
  return {vreinterpretq_f32_s32(bits.low), vreinterpretq_f32_s32(bits.high)};
}

template <Dtype Code>
INLINE int16x8_t codes_at(int16x8_t v, int place) {
  if constexpr (Code == kI8) return vshrq_n_s16(place ? v : vshlq_n_s16(v, 8), 8);
  return vandq_s16(vshlq_s16(v, vdupq_n_s16(-4 * place)), vdupq_n_s16(15));
}
template <Dtype Code>
INLINE Shorts codes_at(Ints v, int place) {
  Shorts words = as_shorts(v);
  return {codes_at<Code>(words.low, place), codes_at<Code>(words.high, place)};
}

INLINE Shorts mul_sub(Shorts a, Shorts b, Shorts less) {
  return {vsubq_s16(vmulq_s16(a.low, b.low), less.low), vsubq_s16(vmulq_s16(a.high, b.high), less.high)};
}

INLINE int32x4_t products(int16x8_t a, int16x8_t b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
INLINE Ints products(Shorts a, Shorts b) { return {products(a.low, b.low), products(a.high, b.high)}; }

// Unlike `mul_add`, this keeps each product in its own lane.
INLINE Ints add_products(Shorts a, Shorts b, Ints sum) {
  Ints added = products(a, b);
  return {vaddq_s32(sum.low, added.low), vaddq_s32(sum.high, added.high)};
}

INLINE Longs mul_add_pairs(Ints v, Ints factors, Longs sum) {
  int32x4_t pairs = vpaddq_s32(v.low, v.high), shared = vuzp1q_s32(factors.low, factors.high);
  return vmlal_high_s32(vmlal_s32(sum, vget_low_s32(pairs), vget_low_s32(shared)), pairs, shared);
}

INLINE i64 total(Longs v) { return vaddvq_s64(v); }

INLINE Table table_of(const int8_t* values) { return vld1q_s8(values); }
INLINE float32x4_t look_up(Table table, int32x4_t v, int place) {
  uint8x16_t bytes = vreinterpretq_u8_s32(v);
  int8x16_t values = vqtbl1q_s8(table, place % 2 ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15)));
  return vcvtq_f32_s32(vshrq_n_s32(vshlq_s32(vreinterpretq_s32_s8(values), vdupq_n_s32(24 - place / 2 * 8)), 24));
}
INLINE Floats look_up(Table table, Ints v, int place) {
  return {look_up(table, v.low, place), look_up(table, v.high, place)};
}
constexpr float kTableGain = 1;

INLINE void add_nested(const uint8_t* codes, int16_t step, const uint8_t* token, int32x4_t& high, int32x4_t& low) {
  uint8x16_t bytes = vld1q_u8(codes), halves[2] = {vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8(bytes, 4)};
  int16x8_t highs = vdupq_n_s16(0);
  uint16x8_t lows = vdupq_n_u16(0);
  UNROLL for (int odd = 0; odd < 2; odd++) {
    int8x16_t w = vreinterpretq_s8_u8(halves[odd]), x_high = vld1q_s8((const int8_t*)token + 32 * odd);
    uint8x16_t x_low = vld1q_u8(token + 64 + 32 * odd);
    highs = vmlal_high_s8(vmlal_s8(highs, vget_low_s8(w), vget_low_s8(x_high)), w, x_high);
    lows = vmlal_high_u8(vmlal_u8(lows, vget_low_u8(halves[odd]), vget_low_u8(x_low)), halves[odd], x_low);
  }
  high = mul_add(highs, vdupq_n_s16(step), high);
  low = mul_add(vreinterpretq_s16_u16(lows), vdupq_n_s16(step), low);
}
INLINE void add_nested(const uint8_t* codes, const int16_t* pairs, const uint8_t* token, Ints& high, Ints& low) {
  add_nested(codes, pairs[0] & 255, token, high.low, low.low);
  add_nested(codes + 16, pairs[1] & 255, token + 16, high.high, low.high);
}

INLINE void expand_nested(const uint8_t* codes, const int16_t* pairs, uint8_t* out) {
  UNROLL for (int cell = 0; cell < 2; cell++) {
    uint8x16_t bytes = vld1q_u8(codes + 16 * cell), step = vdupq_n_u8(pairs[cell]), base = vdupq_n_u8(pairs[cell] >> 8);
    uint8x16_t even = vmlaq_u8(base, vandq_u8(bytes, vdupq_n_u8(15)), step);
    vst2q_u8(out + 32 * cell, (uint8x16x2_t{{even, vmlaq_u8(base, vshrq_n_u8(bytes, 4), step)}}));
  }
}

INLINE float from_half(uint16_t bits) {
  return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits))), 0);
}
INLINE uint16_t to_half(float value) {
  return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0);
}
INLINE void pause() { asm volatile("yield"); }

}  // namespace simd
