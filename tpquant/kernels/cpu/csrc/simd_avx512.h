// simd_avx2.h says what each function does. This set also has VNNI, which multiplies and adds integers at once.
#pragma once
// GCC 12 warns of the placeholder vectors in its own intrinsics, which it leaves undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), \
                             apply_to = function)
#define END_OF_KERNELS _Pragma("clang attribute pop")
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define END_OF_KERNELS
#endif

#define HAS_BYTE_PRODUCTS

namespace simd {

constexpr int kLanes = 16, kRegisters = 32;
using Floats = __m512;
using Shorts = __m512i;
using Ints = __m512i;

template <typename Vector>
INLINE Vector in_register(Vector value) {
  asm("" : "+v"(value));
  return value;
}

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats load(const float* p) { return in_register(_mm512_loadu_ps(p)); }
INLINE void store(float* p, Floats v) { _mm512_storeu_ps(p, v); }
INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

template <Dtype Type>
INLINE Floats upcast(const void* p) {
  if constexpr (Type == kI8) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
  __m256i halves = _mm256_loadu_si256((const __m256i*)p);
  if constexpr (Type == kF16) return _mm512_cvtph_ps(halves);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

INLINE void totals(const Floats* v, float* out) {
  Floats ab = add(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
  Floats cd = add(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
  Floats quads = add(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xee));
  __m256 half = _mm256_add_ps(_mm512_castps512_ps256(quads), _mm512_extractf32x8_ps(quads, 1));
  _mm_storeu_ps(out, _mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1)));
}

INLINE void load_columns(const char* p, i64 stride, Floats* out) {
  Floats rows[4];
  UNROLL for (int i = 0; i < 4; i++) {
    rows[i] = _mm512_broadcast_f32x4(_mm_loadu_ps((const float*)(p + i * stride)));
    rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps((const float*)(p + (i + 4) * stride)), 1);
    rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps((const float*)(p + (i + 8) * stride)), 2);
    rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps((const float*)(p + (i + 12) * stride)), 3);
  }
  Floats low[2] = {_mm512_unpacklo_ps(rows[0], rows[1]), _mm512_unpacklo_ps(rows[2], rows[3])};
  Floats high[2] = {_mm512_unpackhi_ps(rows[0], rows[1]), _mm512_unpackhi_ps(rows[2], rows[3])};
  out[0] = _mm512_shuffle_ps(low[0], low[1], 0x44), out[1] = _mm512_shuffle_ps(low[0], low[1], 0xee);
  out[2] = _mm512_shuffle_ps(high[0], high[1], 0x44), out[3] = _mm512_shuffle_ps(high[0], high[1], 0xee);
}

template <Dtype Type>
INLINE Floats half_of(Floats pairs, int place) {
  __m512i words = _mm512_castps_si512(pairs);
  if constexpr (Type == kBF16)
    return _mm512_castsi512_ps(place ? _mm512_and_si512(words, _mm512_set1_epi32(0xffff0000))
                                     : _mm512_slli_epi32(words, 16));
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(place ? _mm512_srli_epi32(words, 16) : words));
}

INLINE Shorts load(const int16_t* p) { return in_register(_mm512_loadu_si512(p)); }
INLINE Shorts load_int8(const uint8_t* p) { return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)p)); }
INLINE Ints splat_word(const uint8_t* p) {
  int32_t word;
  memcpy(&word, p, 4);
  return _mm512_set1_epi32(word);
}
INLINE Ints zero_ints() { return _mm512_setzero_si512(); }

// In assembly, because GCC gives the intrinsic's result a register of its own and then copies it back.
INLINE Ints mul_add(Shorts a, Shorts b, Ints sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// 64 signed bytes, and the same with 128 added to each.
INLINE __m512i load(const int8_t* p) { return in_register(_mm512_loadu_si512(p)); }
INLINE __m512i load_unsigned(const uint8_t* p) {
  return _mm512_xor_si512(_mm512_loadu_si512(p), _mm512_set1_epi8(-128));
}

// Adds four products to each lane.
INLINE Ints mul_add_bytes(__m512i unsigned_bytes, __m512i signed_bytes, Ints sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}

template <int Shift>
INLINE void add_to_longs(Floats words, i64* sums) {
  __m512i ints = _mm512_castps_si512(words);
  __m256i halves[2] = {_mm512_castsi512_si256(ints), _mm512_extracti64x4_epi64(ints, 1)};
  UNROLL for (int i = 0; i < 2; i++) {
    __m512i longs = _mm512_slli_epi64(_mm512_cvtepi32_epi64(halves[i]), Shift);
    _mm512_storeu_si512(sums + 8 * i, _mm512_add_epi64(_mm512_loadu_si512(sums + 8 * i), longs));
  }
}

INLINE void totals(const Ints* v, i64* out) {
  // Only one addition fits 32 bits. Lanes then go a, b, a, b and c, d, c, d.
  __m512i ab = _mm512_add_epi32(_mm512_unpacklo_epi32(v[0], v[1]), _mm512_unpackhi_epi32(v[0], v[1]));
  __m512i cd = _mm512_add_epi32(_mm512_unpacklo_epi32(v[2], v[3]), _mm512_unpackhi_epi32(v[2], v[3]));
  __m512i halves[2] = {_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd)};
  __m512i wide = _mm512_setzero_si512();
  UNROLL for (__m512i half : halves) {
    wide = _mm512_add_epi64(wide, _mm512_cvtepi32_epi64(_mm512_castsi512_si256(half)));
    wide = _mm512_add_epi64(wide, _mm512_cvtepi32_epi64(_mm512_extracti64x4_epi64(half, 1)));
  }
  _mm256_storeu_si256((__m256i*)out,
                      _mm256_add_epi64(_mm512_castsi512_si256(wide), _mm512_extracti64x4_epi64(wide, 1)));
}

template <Dtype Code>
INLINE void decode(const uint8_t* p, Floats& low, Floats& high) {
  if constexpr (Code == kI8) {
    low = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
    high = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p + 1)));
  } else {
    // Shifted into place, an FP8 code is a float16.
    __m512i halves = Code == kE5M2 ? _mm512_slli_epi16(load_int8(p), 8)
                                   : _mm512_and_si512(_mm512_slli_epi16(load_int8(p), 7), _mm512_set1_epi16(~0x4000));
    low = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
  }
}

template <Dtype Code>
constexpr float kGain = Code == kE4M3 ? 256.f : 1.f;

using Longs = __m512i;
using Table = __m512;

INLINE Ints load(const int32_t* p) { return _mm512_loadu_si512(p); }
INLINE Ints load_codes(const uint8_t* p) { return in_register(_mm512_loadu_si512(p)); }
INLINE void store(int16_t* p, Shorts v) { _mm512_storeu_si512(p, v); }
INLINE void store(int32_t* p, Ints v) { _mm512_storeu_si512(p, v); }
INLINE Ints to_lanes(const uint8_t* p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE Ints to_lanes(const uint16_t* p) { return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)); }
INLINE Shorts as_shorts(Ints v) { return v; }
INLINE Longs zero_longs() { return _mm512_setzero_si512(); }

// Half a vector is enough, and crosses a cache line half as often.
INLINE Floats spread(const float* p, Ints index) {
  return _mm512_permutexvar_ps(index, _mm512_castps256_ps512(_mm256_loadu_ps(p)));
}
INLINE Ints spread(const int32_t* p, Ints index) { return _mm512_castps_si512(spread((const float*)p, index)); }

template <Dtype Code>
INLINE Shorts codes_at(Ints v, int place) {
  if constexpr (Code == kI8) return _mm512_srai_epi16(place ? v : _mm512_slli_epi16(v, 8), 8);
  return place == 3 ? _mm512_srli_epi16(v, 12)
                    : _mm512_and_si512(_mm512_srli_epi16(v, 4 * place), _mm512_set1_epi16(15));
}

INLINE Shorts mul_sub(Shorts a, Shorts b, Shorts less) { return _mm512_sub_epi16(_mm512_mullo_epi16(a, b), less); }
INLINE Ints products(Shorts a, Shorts b) { return _mm512_madd_epi16(a, b); }
INLINE Ints add_products(Shorts a, Shorts b, Ints sum) { return mul_add(a, b, sum); }

INLINE Longs mul_add_pairs(Ints v, Ints factors, Longs sum) {
  return _mm512_add_epi64(sum, _mm512_mul_epi32(_mm512_add_epi32(v, _mm512_shuffle_epi32(v, _MM_PERM_CDAB)), factors));
}

INLINE i64 total(Longs v) { return _mm512_reduce_add_epi64(v); }

INLINE Table table_of(const int8_t* values) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)values)));
}
INLINE Floats look_up(Table table, Ints v, int place) {
  return _mm512_permutexvar_ps(_mm512_srli_epi32(v, 4 * place), table);
}
constexpr float kTableGain = 1;

INLINE Shorts from_pairs(const int16_t* pairs, uint16_t pick) {
  i64 all;
  memcpy(&all, pairs, 8);
  constexpr i64 kNext = 0x0202020202020202;
  __m512i places = _mm512_set_epi64(3 * kNext, 3 * kNext, 2 * kNext, 2 * kNext, kNext, kNext, 0, 0);
  return _mm512_shuffle_epi8(_mm512_set1_epi64(all), _mm512_add_epi8(places, _mm512_set1_epi16(pick)));
}
constexpr uint16_t kStepAsShort = 0x8000, kBaseTwice = 0x0101;

INLINE void add_nested(const uint8_t* codes, const int16_t* pairs, const uint8_t* token, Ints& high, Ints& low) {
  __m512i bytes = load_codes(codes), mask = _mm512_set1_epi8(15), steps = from_pairs(pairs, kStepAsShort);
  __m512i even = _mm512_and_si512(bytes, mask), odd = _mm512_and_si512(_mm512_srli_epi16(bytes, 4), mask);
  const __m512i* x = (const __m512i*)token;
  high = mul_add(_mm512_add_epi16(_mm512_maddubs_epi16(even, x[0]), _mm512_maddubs_epi16(odd, x[1])), steps, high);
  low = mul_add(_mm512_add_epi16(_mm512_maddubs_epi16(x[2], even), _mm512_maddubs_epi16(x[3], odd)), steps, low);
}

INLINE void expand_nested(const uint8_t* codes, const int16_t* pairs, uint8_t* out) {
  __m512i bytes = load_codes(codes), mask = _mm512_set1_epi8(15);
  __m512i steps = from_pairs(pairs, kStepAsShort), bases = from_pairs(pairs, kBaseTwice);
  __m512i even = _mm512_add_epi8(_mm512_mullo_epi16(_mm512_and_si512(bytes, mask), steps), bases);
  __m512i odd = _mm512_add_epi8(_mm512_mullo_epi16(_mm512_and_si512(_mm512_srli_epi16(bytes, 4), mask), steps), bases);
  __m512i fronts = _mm512_unpacklo_epi8(even, odd), backs = _mm512_unpackhi_epi8(even, odd);
  _mm512_storeu_si512(out, _mm512_permutex2var_epi64(fronts, _mm512_set_epi64(11, 10, 3, 2, 9, 8, 1, 0), backs));
  _mm512_storeu_si512(out + 64, _mm512_permutex2var_epi64(fronts, _mm512_set_epi64(15, 14, 7, 6, 13, 12, 5, 4), backs));
}

INLINE float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
INLINE void pause() { _mm_pause(); }

}  // namespace simd
