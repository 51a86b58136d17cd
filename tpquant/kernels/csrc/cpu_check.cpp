// Compiled for the baseline CPU, so that it can run before any kernel does.
#include "abi.h"

const char* tpq_instruction_set() {
#if defined(__x86_64__)
  // Every CPU with AVX2 also has F16C.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "avx2" : nullptr;
#else
  return "neon";
#endif
}
