// Compiled for the baseline CPU, so that it can run before any kernel does.
#include <cstring>

#include "abi.h"

int tpq_size_of(const char* name) {
#define ANSWER_FOR(Struct) \
  if (!strcmp(name, #Struct)) return sizeof(Struct)
  ANSWER_FOR(Element);
  ANSWER_FOR(Spec);
  ANSWER_FOR(Weight);
  ANSWER_FOR(LinearCall);
  ANSWER_FOR(Channel);
  ANSWER_FOR(CollectiveCall);
  ANSWER_FOR(Rows);
  ANSWER_FOR(RowsCall);
  ANSWER_FOR(SearchCall);
  ANSWER_FOR(Cache);
  ANSWER_FOR(StoreCall);
  ANSWER_FOR(AttentionCall);
  ANSWER_FOR(Strided);
  ANSWER_FOR(ArithmeticCall);
  ANSWER_FOR(Step);
  ANSWER_FOR(ReplayCall);
  return 0;
}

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
