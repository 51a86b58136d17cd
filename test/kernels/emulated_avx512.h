// AVX-512's intrinsics on any CPU: SIMDe's, and the few that its version 0.7.4 lacks.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>

namespace emulation {

// Converts each element of a vector.
template <typename From, typename To, typename Out, typename In>
Out converted(In in) {
  From from[sizeof(In) / sizeof(From)];
  To to[sizeof(Out) / sizeof(To)];
  memcpy(from, &in, sizeof in);
  for (size_t i = 0; i < sizeof(Out) / sizeof(To); i++) to[i] = To(from[i]);
  Out out;
  memcpy(&out, to, sizeof out);
  return out;
}

inline __m512i shuffled(__m512i in, int order) {
  int32_t from[16], to[16];
  memcpy(from, &in, sizeof in);
  for (int i = 0; i < 16; i++) to[i] = from[i / 4 * 4 + (order >> i % 4 * 2 & 3)];
  return _mm512_loadu_si512(to);
}

inline i64 total(__m512i in) {
  uint64_t lanes[8], sum = 0;
  memcpy(lanes, &in, sizeof in);
  for (uint64_t lane : lanes) sum += lane;
  return sum;
}

}  // namespace emulation

#define _mm512_cvtepi8_epi32 emulation::converted<int8_t, int32_t, __m512i>
#define _mm512_cvtepu8_epi32 emulation::converted<uint8_t, int32_t, __m512i>
#define _mm512_cvtepu16_epi32 emulation::converted<uint16_t, int32_t, __m512i>
#define _mm512_cvtepi32_epi16 emulation::converted<int32_t, int16_t, __m256i>
#define _mm512_cvtepi32_epi64 emulation::converted<int32_t, i64, __m512i>
#define _mm512_cvtepi32_ps emulation::converted<int32_t, float, __m512>
#define _mm512_cvtph_ps emulation::converted<_Float16, float, __m512>
#define _cvtsh_ss emulation::converted<_Float16, float, float, uint16_t>
#define _cvtss_sh(value, rounding) emulation::converted<float, _Float16, uint16_t>(value)
#define _mm512_extractf32x8_ps(v, half) _mm256_castsi256_ps(_mm512_extracti64x4_epi64(_mm512_castps_si512(v), half))
#define _mm512_reduce_add_epi64 emulation::total
#define _mm512_shuffle_epi32 emulation::shuffled
#define _MM_PERM_CDAB 0xb1
#undef _mm512_madd_epi16  // its alias takes the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
