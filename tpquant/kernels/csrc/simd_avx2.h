#pragma once
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#define END_OF_KERNELS _Pragma("clang attribute pop")
#else
#pragma GCC target("avx2,fma,f16c")
#define END_OF_KERNELS
#endif

namespace simd {

using Floats = __m256;
using Shorts = __m256i;
using Ints = __m256i;

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats load(const float* p) { return _mm256_loadu_ps(p); }
INLINE void store(float* p, Floats v) { _mm256_storeu_ps(p, v); }
INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// The totals of four vectors.
INLINE void totals(const Floats* v, float* out) {
  Floats quads = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  _mm_storeu_ps(out, _mm_add_ps(_mm256_castps256_ps128(quads), _mm256_extractf128_ps(quads, 1)));
}

INLINE Shorts load(const int16_t* p) { return _mm256_loadu_si256((const __m256i*)p); }
INLINE Shorts widen(const uint8_t* p) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)); }
INLINE Ints zero_ints() { return _mm256_setzero_si256(); }

// Adds two products to each lane.
INLINE Ints mul_add(Shorts a, Shorts b, Ints sum) {
  sum = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
  asm("" : "+x"(sum));  // or the compiler regroups the additions and runs out of registers
  return sum;
}

// The totals of four vectors whose lanes are below 2^30 in size.
INLINE void totals(const Ints* v, i64* out) {
  __m256i wide[4];
  UNROLL for (int i = 0; i < 4; i++) wide[i] =
      _mm256_cvtepi32_epi64(_mm_add_epi32(_mm256_castsi256_si128(v[i]), _mm256_extracti128_si256(v[i], 1)));
  __m256i ab = _mm256_add_epi64(_mm256_unpacklo_epi64(wide[0], wide[1]), _mm256_unpackhi_epi64(wide[0], wide[1]));
  __m256i cd = _mm256_add_epi64(_mm256_unpacklo_epi64(wide[2], wide[3]), _mm256_unpackhi_epi64(wide[2], wide[3]));
  _mm256_storeu_si256((__m256i*)out, _mm256_add_epi64(_mm256_permute2x128_si256(ab, cd, 0x20),
                                                      _mm256_permute2x128_si256(ab, cd, 0x31)));
}

// Sixteen codes as floats. An FP8 byte is moved into fp16 position, which leaves e4m3 2^8 too small.
template <Dtype Code>
INLINE void decode(const uint8_t* p, Floats& low, Floats& high) {
  if constexpr (Code == kI8) {
    low = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
    high = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(p + 8))));
  } else {
    __m256i halves = Code == kE5M2 ? _mm256_slli_epi16(widen(p), 8)
                                   : _mm256_and_si256(_mm256_slli_epi16(widen(p), 7), _mm256_set1_epi16(~0x4000));
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  }
}

INLINE float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
INLINE void pause() { _mm_pause(); }

}  // namespace simd
