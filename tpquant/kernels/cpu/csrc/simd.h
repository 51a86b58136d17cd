// Picks this architecture's vector header. The rest of the including file is compiled for that set.
//
// Each header gives the same small vocabulary:
//   Floats   kLanes floats        Shorts   twice as many int16        Ints   kLanes int32
//   Longs    half as many int64   Table    the values of the sixteen 4-bit codes
// and says how many of these fit its registers.
#pragma once
// Standard headers come first: their inline functions must stay baseline code.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "abi.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

#if defined(TPQUANT_AVX512)
#include "simd_avx512.h"
#elif defined(__x86_64__)
#include "simd_avx2.h"
#elif defined(__aarch64__)
#include "simd_neon.h"
#else
#error "tpquant has kernels for x86-64 and AArch64"
#endif
