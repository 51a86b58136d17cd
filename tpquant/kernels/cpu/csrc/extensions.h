// The instructions that a CPU may have beyond its library's set: AVX-VNNI beside AVX2, and AMX beside AVX-512.
//
// They are in assembly, so no other code is compiled for them, and the compiler need not know them.
#pragma once
#include "simd.h"

#if defined(TPQUANT_EMULATION)  // a test's header, which defines the same names in plain C++
#include TPQUANT_EMULATION
#elif defined(__x86_64__) && !defined(TPQUANT_OLD_ASSEMBLER)

#if defined(TPQUANT_AVX512)
#define HAS_AMX
#else
#define HAS_AVX_VNNI

// Without the {vex}, these would be AVX-512's instructions of the same names.
namespace avx_vnni {

// Adds two products of int16 to each lane.
INLINE simd::Ints mul_add(simd::Shorts a, simd::Shorts b, simd::Ints sum) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// Adds four products of bytes to each lane.
INLINE simd::Ints mul_add_bytes(simd::Ints unsigned_bytes, simd::Ints signed_bytes, simd::Ints sum) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
  return sum;
}

}  // namespace avx_vnni
#endif

// GCC 12's intrinsics for these do not declare the memory that they read, so it may drop the stores to it.
namespace amx {

INLINE void configure(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
INLINE void release() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
INLINE void load(const void* rows, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}

// As `load`, for data that need not stay in the first-level cache.
template <int Tile>
INLINE void stream(const void* rows, i64 stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store(void* rows, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}

// Sums[m][n] += Left[m][k] * Right[k / 4][4 * n + k % 4] for every k. Left's bytes are signed.
template <int Sums, int Left, int Right, bool RightIsSigned>
INLINE void mul_add() {
  if constexpr (RightIsSigned)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
  else
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace amx
#endif
