// What this CPU can run. It is compiled for the baseline CPU, so that it can run before any kernel does.
#include <cstring>
#include <initializer_list>

#include "abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

// Older compilers' __builtin_cpu_supports knows neither extension.
Extension tpq_enable_extension() {
#if defined(__x86_64__) && !defined(TPQUANT_OLD_ASSEMBLER)
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return kNoExtension;
#if !defined(TPQUANT_AVX512)
  constexpr unsigned kAvxVnniBit = 1 << 4;
  if (eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit)) return kAvxVnni;
#elif defined(__linux__)
  constexpr unsigned kTileAndInt8Bits = 3 << 24;
  // Linux kills a process that uses tiles without having asked. Its answer holds for all threads, and after a fork.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  bool has_amx = (edx & kTileAndInt8Bits) == kTileAndInt8Bits;
  if (has_amx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return kAmx;
#endif
#endif
  return kNoExtension;
}

// No size is a whole number of tiles. AMX reads the first rows in place for the fewer tokens, and copies for the more.
bool tpq_check_extension(Extension extension) {
  constexpr i64 kOutputs = 37, kInputs = 150, kMostTokens = 71;
  int8_t codes[kOutputs * kInputs];
  float x[kMostTokens * kInputs];
  uint32_t random = 1;
  for (int8_t& code : codes) code = int8_t((random = random * 1664525 + 1013904223) >> 24);
  for (float& value : x) value = int16_t((random = random * 1664525 + 1013904223) >> 16);
  LinearCall call = {};
  Weight& w = call.weight;
  w.spec.quantizes_input = w.spec.exact = true;
  w.codes = codes, w.dtype = kI8, w.readable_codes = sizeof codes;
  w.outputs = kOutputs, w.inputs = w.row_stride = call.width = kInputs;
  call.x = x, call.x_dtype = kF32, call.out_dtype = kI64, call.threads = 1;
  for (float largest : {127.f, 32767.f})
    for (i64 tokens : {i64(23), kMostTokens}) {
      i64 expected[kMostTokens * kOutputs] = {}, actual[kMostTokens * kOutputs] = {};
      w.spec.activations.largest = largest, call.tokens = tokens;
      call.extension = kNoExtension, call.out = expected;
      if (tpq_linear(&call)) return false;
      call.extension = extension, call.out = actual;
      if (tpq_linear(&call) || memcmp(expected, actual, sizeof actual)) return false;
    }
  return true;
}
