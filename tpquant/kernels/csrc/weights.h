// Reading a weight's scales, and turning sums into outputs.
#pragma once
#include "support.h"

constexpr i64 kStep = 16;  // codes per inner-loop step

// The scales of one weight row.
struct RowScales {
  const void* data;
  bool exponents;
  i64 start, stride;

  RowScales() = default;
  INLINE RowScales(const Weight& w, i64 row)
      : data(w.scale),
        exponents(w.scale_dtype == kE8M0),
        start(Blocks{w.codes.rows, w.spec.row_block, w.spec.row_offset}.index(row) * w.scale_row_stride),
        stride(w.scale_col_stride) {}

  INLINE float operator[](i64 block) const {
    i64 at = start + block * stride;
    return exponents ? from_e8m0(((const uint8_t*)data)[at]) : ((const float*)data)[at];
  }
};

INLINE const uint8_t* row_codes(const Weight& w, i64 row) {
  return (const uint8_t*)w.codes.data + row * w.codes.stride;
}

// Walks through the codes that are needed next, so that memory is read while the cores compute.
struct Prefetcher {
  uintptr_t address;
  i64 step;
  INLINE void advance() {
    __builtin_prefetch((const void*)address, 0, 2);
    address += step;
  }
};

// Adds the bias to `count` consecutive outputs of one token, and stores them.
inline void emit(const LinearCall& call, i64 token, i64 row, i64 count, float* values) {
  const Weight& w = call.weight;
  float bias[64];
  for (i64 done = 0; w.bias && done < count; done += 64) {
    i64 part = std::min<i64>(64, count - done);
    read_floats(w.bias, w.bias_dtype, row + done, part, bias);
    for (i64 i = 0; i < part; i++) values[done + i] += bias[i];
  }
  write_floats(values, count, call.out, call.out_dtype, token * w.codes.rows + row);
}

// The same for at most 64 integer sums, which first take the token's scale and then the row's.
inline void emit(const LinearCall& call, i64 token, i64 row, i64 count, const i64* sums, float x_scale) {
  if (call.out_dtype == kI64)
    return (void)std::copy_n(sums, count, (i64*)call.out + token * call.weight.codes.rows + row);
  float values[64];
  for (i64 i = 0; i < count; i++) values[i] = float(sums[i]) * x_scale * RowScales(call.weight, row + i)[0];
  emit(call, token, row, count, values);
}
