// Reading a weight's scales, and turning sums into outputs.
#pragma once
#include "support.h"

constexpr i64 kStep = 2 * simd::kLanes;  // codes per inner-loop step
constexpr i64 kFewTokens = 3;

// A table, because a vector is filled more cheaply from memory than from an integer register.
struct E8M0Values {
  float of[256] = {0x1p-127f};
  constexpr E8M0Values() {
    for (int byte = 1; byte < 255; byte++) of[byte] = of[byte - 1] * 2;
    of[255] = NAN;
  }
};
constexpr E8M0Values kE8M0Values;

// The scales of one weight row.
struct RowScales {
  const void* data;
  bool exponents;
  i64 start, stride;

  RowScales() = default;
  INLINE RowScales(const Weight& w, i64 row)
      : data(w.scale),
        exponents(w.scale_dtype == kE8M0),
        start(Blocks{w.outputs, w.spec.row_block, w.spec.row_offset}.index(row) * w.scale_row_stride),
        stride(w.scale_col_stride) {}

  INLINE const uint8_t* address() const { return (const uint8_t*)data + start * (exponents ? 1 : 4); }

  INLINE const float* at(i64 block) const {
    i64 index = start + block * stride;
    return exponents ? &kE8M0Values.of[((const uint8_t*)data)[index]] : (const float*)data + index;
  }
};

INLINE const uint8_t* row_codes(const Weight& w, i64 row) { return (const uint8_t*)w.codes + row * w.row_stride; }

// The same for a weight that may have two codes to a byte. It is only good for prefetching.
INLINE uintptr_t row_address(const Weight& w, i64 row) {
  return uintptr_t(w.codes) + (w.first_code + row * w.row_stride) / (w.dtype == kU4 || w.dtype == kE2M1 ? 2 : 1);
}

// Where the codes lie that are multiplied next, when `row` is the next row.
INLINE uintptr_t upcoming_codes(const Weight& w, i64 row) {
  return w.upcoming ? uintptr_t(w.upcoming) : row_address(w, row);
}

// Walks through the codes that are needed next, so that memory is read while the cores compute.
struct Prefetcher {
  uintptr_t address;
  i64 step;
  template <int Lines = 1>
  INLINE void advance() {
    UNROLL for (int line = 0; line < Lines; line++) __builtin_prefetch((const void*)(address + 64 * line), 0, 2);
    address += step;
  }
};

// Adds the bias to `count` consecutive outputs of one token, and stores them.
inline void emit(const LinearCall& call, i64 token, i64 row, i64 count, float* values) {
  float bias[64];
  for (i64 done = 0; call.bias && done < count; done += 64) {
    i64 part = std::min<i64>(64, count - done);
    read_floats(call.bias, call.bias_dtype, row + done, part, bias);
    for (i64 i = 0; i < part; i++) values[done + i] += bias[i];
  }
  write_floats(values, count, call.out, call.out_dtype, token * call.weight.outputs + row);
}

// Rounds each sum once. Only AVX-512 converts vectors of int64, so the others put a sum in a double's mantissa.
INLINE void to_floats(const i64* __restrict sums, i64 count, float* __restrict values) {
  if constexpr (simd::kLanes == 8) {
    uint64_t all_bits = 0;
    for (i64 i = 0; i < count; i++) {
      uint64_t mantissa = uint64_t(sums[i]) + (uint64_t(1) << 51), bits = mantissa | uint64_t(1023 + 52) << 52;
      double lifted;
      memcpy(&lifted, &bits, 8);
      values[i] = float(lifted - 0x1.8p52), all_bits |= mantissa;
    }
    if (!(all_bits >> 52)) return;
  }
  for (i64 i = 0; i < count; i++) values[i] = float(sums[i]);
}

constexpr float kHugeScale = 0x1p64f;  // HUGE_SCALE in interface.py

// The same for at most 64 integer sums, which first take the token's scale and then the row's, or the unit.
inline void emit(const LinearCall& call, i64 token, i64 row, i64 count, const i64* sums, float x_scale) {
  if (call.out_dtype == kI64) return (void)std::copy_n(sums, count, (i64*)call.out + token * call.weight.outputs + row);
  float values[64];
  const Weight& w = call.weight;
  bool is_huge = x_scale > kHugeScale;
  if (is_huge) x_scale /= kHugeScale;
  to_floats(sums, count, values);
  if (w.spec.unit)
    for (i64 i = 0; i < count; i++) values[i] = values[i] * x_scale * w.spec.unit;
  else if (w.spec.row_block == 1 && w.scale_row_stride == 1 && w.scale_dtype == kF32)  // this loop takes whole vectors
    for (i64 i = 0; i < count; i++) values[i] = values[i] * x_scale * ((const float*)w.scale)[row + i];
  else
    for (i64 i = 0; i < count; i++) values[i] = values[i] * x_scale * *RowScales(w, row + i).at(0);
  for (i64 i = 0; is_huge && i < count; i++) values[i] *= kHugeScale;
  emit(call, token, row, count, values);
}

// The walk for very few tokens, where memory is the limit. It reads four rows at a time, one from each quarter of
// [begin, end): four long runs keep the hardware prefetcher much busier than neighbouring rows do.
// dot(rows, token, out) gives four results, and done(token, first_row, count, results) takes a run of them.
template <typename Sum, i64 MostTokens = kFewTokens, typename Dot, typename Done>
INLINE void in_four_streams(i64 begin, i64 end, i64 tokens, Dot dot, Done done) {
  constexpr i64 kRun = 64;
  i64 quarter = ceil_div(end - begin, 4);
  for (i64 top = 0; top < quarter; top += kRun) {
    Sum results[MostTokens][4][kRun];
    i64 count = std::min(kRun, quarter - top);
    for (i64 i = 0; i < count; i++)
      for (i64 token = 0; token < tokens; token++) {
        i64 rows[4];
        Sum out[4];
        UNROLL for (int r = 0; r < 4; r++) rows[r] = std::min(begin + r * quarter + top + i, end - 1);
        dot(rows, token, out);
        UNROLL for (int r = 0; r < 4; r++) results[token][r][i] = out[r];
      }
    for (i64 token = 0; token < tokens; token++)
      for (i64 r = 0, first = begin + top; r < 4 && first < end; r++, first += quarter)
        done(token, first, std::min(count, end - first), results[token][r]);
  }
}

// For a cache line of each stream.
template <int Streams = 4>
INLINE void prefetch_streams(const uint8_t* const* rows, i64 k) {
  UNROLL for (int r = 0; r < Streams; r++) __builtin_prefetch(rows[r] + k + 1024);
}
