// Picks this architecture's vector header. The rest of the including file is compiled for that set.
//
// Each header gives the same small vocabulary:
//   Floats   8 floats        Shorts   16 int16        Ints   8 int32
#pragma once
// Standard headers come first: their inline functions must stay baseline code.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "abi.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__x86_64__)
#include "simd_avx2.h"
#elif defined(__aarch64__)
#include "simd_neon.h"
#else
#error "tpquant has kernels for x86-64 and AArch64"
#endif
