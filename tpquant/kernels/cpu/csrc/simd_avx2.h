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

constexpr int kLanes = 8, kRegisters = 16;
using Floats = __m256;
using Shorts = __m256i;
using Ints = __m256i;

// Left alone, the compiler loads a value again for each use, and regroups sums until it runs out of registers.
template <typename Vector>
INLINE Vector in_register(Vector value) {
  asm("" : "+x"(value));
  return value;
}

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats load(const float* p) { return in_register(_mm256_loadu_ps(p)); }
INLINE void store(float* p, Floats v) { _mm256_storeu_ps(p, v); }
INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// kLanes 16-bit floats or int8 codes, as floats.
template <Dtype Type>
INLINE Floats upcast(const void* p) {
  if constexpr (Type == kI8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
  __m128i halves = _mm_loadu_si128((const __m128i*)p);
  if constexpr (Type == kF16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

// The totals of four vectors.
INLINE void totals(const Floats* v, float* out) {
  Floats quads = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  _mm_storeu_ps(out, _mm_add_ps(_mm256_castps256_ps128(quads), _mm256_extractf128_ps(quads, 1)));
}

// Transposes four 32-bit words of kLanes rows, which are `stride` bytes apart: lane i of out[j] is word j of row i.
INLINE void load_columns(const char* p, i64 stride, Floats* out) {
  Floats rows[4];
  UNROLL for (int i = 0; i < 4; i++) rows[i] =
      _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps((const float*)(p + i * stride))),
                           _mm_loadu_ps((const float*)(p + (i + 4) * stride)), 1);
  Floats low[2] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
  Floats high[2] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
  out[0] = _mm256_shuffle_ps(low[0], low[1], 0x44), out[1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
  out[2] = _mm256_shuffle_ps(high[0], high[1], 0x44), out[3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
}

// The first or the second of the two 16-bit floats that each lane holds.
template <Dtype Type>
INLINE Floats half_of(Floats pairs, int place) {
  __m256i words = _mm256_castps_si256(pairs);
  if constexpr (Type == kBF16)
    return _mm256_castsi256_ps(place ? _mm256_and_si256(words, _mm256_set1_epi32(0xffff0000))
                                     : _mm256_slli_epi32(words, 16));
  __m128i apart = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(words, _mm256_set_m128i(apart, apart)), 0xd8);
  return _mm256_cvtph_ps(place ? _mm256_extracti128_si256(sorted, 1) : _mm256_castsi256_si128(sorted));
}

INLINE Shorts load(const int16_t* p) { return in_register(_mm256_loadu_si256((const __m256i*)p)); }
INLINE __m256i in_both_halves(const uint8_t* p) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p));
}
INLINE Shorts load_int8(const uint8_t* p) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)); }
// Signed bytes, with 128 added to each.
INLINE __m256i load_unsigned(const uint8_t* p) {
  return _mm256_xor_si256(_mm256_loadu_si256((const __m256i*)p), _mm256_set1_epi8(-128));
}
// Gives every lane these four bytes.
INLINE Ints splat_word(const uint8_t* p) {
  int32_t word;
  memcpy(&word, p, 4);
  return _mm256_set1_epi32(word);
}
INLINE Ints zero_ints() { return _mm256_setzero_si256(); }

// Adds two products to each lane, from the same half of the vector. In assembly, because GCC adds into the products'
// register and then copies that back.
INLINE Ints mul_add(Shorts a, Shorts b, Ints sum) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(a, b)));
  return sum;
}

// Adds each lane's bits, as an int32 times 2^Shift, to an int64.
template <int Shift>
INLINE void add_to_longs(Floats words, i64* sums) {
  __m256i ints = _mm256_castps_si256(words);
  __m128i halves[2] = {_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1)};
  UNROLL for (int i = 0; i < 2; i++) {
    __m256i longs = _mm256_slli_epi64(_mm256_cvtepi32_epi64(halves[i]), Shift), *p = (__m256i*)sums + i;
    _mm256_storeu_si256(p, _mm256_add_epi64(_mm256_loadu_si256(p), longs));
  }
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

// `decode` turns a subnormal FP8 code into a subnormal float, which torch.set_flush_denormal(True) would have the CPU
// read as zero. While one of these lives, its thread does not.
#define HAS_SUBNORMAL_GUARD
struct SubnormalGuard {
  static constexpr unsigned kFlushBits = 0x8040;  // of MXCSR: for results, and for operands
  unsigned before = _mm_getcsr();
  SubnormalGuard() {
    if (before & kFlushBits) _mm_setcsr(before & ~kFlushBits);
  }
  ~SubnormalGuard() {
    if (before & kFlushBits) _mm_setcsr(before);
  }
};

// Two vectors of codes as floats, divided by kGain. Each byte is shuffled to the top of its lane: the extending
// instructions cross the halves of a register, and run at half the rate.
template <Dtype Code>
INLINE void decode(const uint8_t* p, Floats& low, Floats& high) {
  __m256i codes = in_both_halves(p);
  if constexpr (Code == kI8) {
    __m256i first = _mm256_setr_epi32(0x00808080, 0x01808080, 0x02808080, 0x03808080, 0x04808080, 0x05808080,
                                      0x06808080, 0x07808080);
    low = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(codes, first));
    high = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(codes, _mm256_add_epi32(first, _mm256_set1_epi32(8 << 24))));
  } else {
    // Codes i and i + 8 share a lane. Moved into place, an FP8 code is a bfloat16 with too small an exponent,
    // and so the top half of a float. This is faster than the conversion from fp16.
    __m256i pairs =
        _mm256_shuffle_epi8(codes, _mm256_setr_epi16(0x080, 0x880, 0x180, 0x980, 0x280, 0xa80, 0x380, 0xb80, 0x480,
                                                     0xc80, 0x580, 0xd80, 0x680, 0xe80, 0x780, 0xf80));
    pairs = Code == kE4M3 ? _mm256_and_si256(_mm256_srai_epi16(pairs, 4), _mm256_set1_epi16(int16_t(0x87f0)))
                          : _mm256_and_si256(_mm256_srai_epi16(pairs, 3), _mm256_set1_epi16(int16_t(0x8fe0)));
    low = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    high = _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(0xffff0000)));
  }
}

template <Dtype Code>
constexpr float kGain = Code == kI8     ? 0x1p-24f
                        : Code == kE4M3 ? 0x1p120f
                                        : 0x1p112f;

using Longs = __m256i;
using Table = __m256i;

INLINE Ints load(const int32_t* p) { return _mm256_loadu_si256((const __m256i*)p); }
INLINE Ints load_codes(const uint8_t* p) { return in_register(_mm256_loadu_si256((const __m256i*)p)); }
INLINE void store(int16_t* p, Shorts v) { _mm256_storeu_si256((__m256i*)p, v); }
INLINE void store(int32_t* p, Ints v) { _mm256_storeu_si256((__m256i*)p, v); }
// kLanes unsigned values, one to a lane.
INLINE Ints to_lanes(const uint8_t* p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE Ints to_lanes(const uint16_t* p) { return _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE Shorts as_shorts(Ints v) { return v; }
INLINE Longs zero_longs() { return _mm256_setzero_si256(); }

// Lane i gets p[index[i]], with every index below half of kLanes. A shuffle across the halves would cost far more.
INLINE Ints spread(const int32_t* p, Ints index) {
  __m256i first_bytes = _mm256_mullo_epi32(index, _mm256_set1_epi32(0x04040404));
  __m256i bytes = _mm256_add_epi32(first_bytes, _mm256_set1_epi32(0x03020100));
  return _mm256_shuffle_epi8(in_both_halves((const uint8_t*)p), bytes);
}
INLINE Floats spread(const float* p, Ints index) { return _mm256_castsi256_ps(spread((const int32_t*)p, index)); }

// From each int16, the code at this place: an unsigned half byte, or a signed byte.
template <Dtype Code>
INLINE Shorts codes_at(Ints v, int place) {
  if constexpr (Code == kI8) return _mm256_srai_epi16(place ? v : _mm256_slli_epi16(v, 8), 8);
  return place == 3 ? _mm256_srli_epi16(v, 12)
                    : _mm256_and_si256(_mm256_srli_epi16(v, 4 * place), _mm256_set1_epi16(15));
}

INLINE Shorts mul_sub(Shorts a, Shorts b, Shorts less) { return _mm256_sub_epi16(_mm256_mullo_epi16(a, b), less); }
// The two products of each lane, added.
INLINE Ints products(Shorts a, Shorts b) { return _mm256_madd_epi16(a, b); }
// As `mul_add`, for a caller that relies on which lane a product goes to.
INLINE Ints add_products(Shorts a, Shorts b, Ints sum) { return mul_add(a, b, sum); }

// Adds each pair of lanes, times the factor that both have.
INLINE Longs mul_add_pairs(Ints v, Ints factors, Longs sum) {
  return _mm256_add_epi64(sum, _mm256_mul_epi32(_mm256_add_epi32(v, _mm256_shuffle_epi32(v, 0xb1)), factors));
}

INLINE i64 total(Longs v) {
  __m128i half = _mm_add_epi64(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  return _mm_cvtsi128_si64(half) + _mm_extract_epi64(half, 1);
}

INLINE Table table_of(const int8_t* values) { return in_both_halves((const uint8_t*)values); }

// The value of each lane's half byte at this place, divided by kTableGain.
INLINE Floats look_up(Table table, Ints v, int place) {
  __m256i values =
      _mm256_shuffle_epi8(table, _mm256_and_si256(_mm256_srli_epi16(v, place % 2 * 4), _mm256_set1_epi8(15)));
  int first = place / 2 << 24 | 0x808080, next = 4 << 24;
  __m128i to_top = _mm_setr_epi32(first, first + next, first + 2 * next, first + 3 * next);
  return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(values, _mm256_set_m128i(to_top, to_top)));
}
constexpr float kTableGain = 0x1p-24f;

// A vector of nested codes has a pair for each 16 bytes. This gives each int16 the bytes of its pair that `pick` names.
INLINE Shorts from_pairs(const int16_t* pairs, uint16_t pick) {
  int32_t both;
  memcpy(&both, pairs, 4);
  return _mm256_shuffle_epi8(_mm256_set1_epi32(both),
                             _mm256_set_m128i(_mm_set1_epi16(pick + 0x0202), _mm_set1_epi16(pick)));
}
constexpr uint16_t kStepAsShort = 0x8000, kBaseTwice = 0x0101;

// Adds `code * step` times a token's high and low bytes, which are arranged as nested::Token says.
INLINE void add_nested(const uint8_t* codes, const int16_t* pairs, const uint8_t* token, Ints& high, Ints& low) {
  __m256i bytes = load_codes(codes), mask = _mm256_set1_epi8(15), steps = from_pairs(pairs, kStepAsShort);
  __m256i even = _mm256_and_si256(bytes, mask), odd = _mm256_and_si256(_mm256_srli_epi16(bytes, 4), mask);
  const __m256i* x = (const __m256i*)token;
  high = mul_add(_mm256_add_epi16(_mm256_maddubs_epi16(even, x[0]), _mm256_maddubs_epi16(odd, x[1])), steps, high);
  low = mul_add(_mm256_add_epi16(_mm256_maddubs_epi16(x[2], even), _mm256_maddubs_epi16(x[3], odd)), steps, low);
}

// Writes `code * step + base` for a vector of codes, in order. A code times its step does not carry out of its byte.
INLINE void expand_nested(const uint8_t* codes, const int16_t* pairs, uint8_t* out) {
  __m256i bytes = load_codes(codes), mask = _mm256_set1_epi8(15);
  __m256i steps = from_pairs(pairs, kStepAsShort), bases = from_pairs(pairs, kBaseTwice);
  __m256i even = _mm256_add_epi8(_mm256_mullo_epi16(_mm256_and_si256(bytes, mask), steps), bases);
  __m256i odd = _mm256_add_epi8(_mm256_mullo_epi16(_mm256_and_si256(_mm256_srli_epi16(bytes, 4), mask), steps), bases);
  __m256i fronts = _mm256_unpacklo_epi8(even, odd), backs = _mm256_unpackhi_epi8(even, odd);
  _mm256_storeu_si256((__m256i*)out, _mm256_permute2x128_si256(fronts, backs, 0x20));
  _mm256_storeu_si256((__m256i*)out + 1, _mm256_permute2x128_si256(fronts, backs, 0x31));
}

INLINE float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
INLINE void pause() { _mm_pause(); }

}  // namespace simd
