// Compiled for the baseline CPU, so that it can run before any kernel does.
#include "abi.h"

#ifndef TPQUANT_HEADER_CHECKSUM  // setup.py defines it
#define TPQUANT_HEADER_CHECKSUM 0
#endif

uint32_t tpq_header_checksum() { return TPQUANT_HEADER_CHECKSUM; }

const char* tpq_instruction_set() {
#if defined(TPQUANT_AVX512)
  bool has_all = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  return has_all ? "avx512" : nullptr;
#elif defined(__x86_64__)
  // Every CPU with AVX2 also has F16C.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "avx2" : nullptr;
#else
  return "neon";
#endif
}
