// int8 weights times integer activations, summed exactly. int8 activations run as int16 ones:
// AVX2's byte multiply saturates, and the ways around that are no faster.
#pragma once
#include "weights.h"

namespace integer_matmul {

// 128 steps of two products of at most 2^22 keep every lane below 2^30.
constexpr i64 kChunk = 128 * kStep;
constexpr i64 kPanel = 32;  // weight rows that stay in cache while the tokens pass
constexpr i64 kTokens = 4;

struct Tokens {
  const int16_t* codes;  // rows are zero-padded to whole steps
  i64 stride;
  const float* scales;
};

template <int R, int T>
INLINE void step(const uint8_t* const* rows, i64 k, const int16_t* x, i64 x_stride, simd::Ints* acc) {
  simd::Shorts w[R];
  UNROLL for (int r = 0; r < R; r++) w[r] = simd::widen(rows[r] + k);
  UNROLL for (int t = 0; t < T; t++) {
    simd::Shorts token = simd::load(x + t * x_stride);
    UNROLL for (int r = 0; r < R; r++) acc[t * R + r] = simd::mul_add(w[r], token, acc[t * R + r]);
  }
}

// Adds the products of R weight rows and T tokens over `count` columns to sums[token][row].
template <int R, int T>
INLINE void tile(const uint8_t* const* rows, const int16_t* x, i64 x_stride, i64 count, i64* sums,
                 Prefetcher& ahead) {
  constexpr int kVectors = (R * T + 3) / 4 * 4;
  simd::Ints acc[kVectors];
  UNROLL for (int i = 0; i < kVectors; i++) acc[i] = simd::zero_ints();
  i64 whole = count / kStep * kStep;
  if (whole < count) {  // a ragged end is copied, so that nothing is read past the row
    uint8_t ends[R][kStep] = {};
    const uint8_t* end_rows[R];
    for (int r = 0; r < R; r++) end_rows[r] = (uint8_t*)memcpy(ends[r], rows[r] + whole, count - whole);
    step<R, T>(end_rows, 0, x + whole, x_stride, acc);
  }
  for (i64 k = 0; k < whole; k += kStep) {
    ahead.advance();
    step<R, T>(rows, k, x + k, x_stride, acc);
  }
  i64 totals[kVectors];
  UNROLL for (int i = 0; i < kVectors; i += 4) simd::totals(acc + i, totals + i);
  UNROLL for (int i = 0; i < R * T; i++) sums[i / R * kPanel + i % R] += totals[i];
}

template <int R, int T>
void panel(const LinearCall& call, const Tokens& x, i64 token, i64 first, i64 count, Prefetcher& shared) {
  const Weight& w = call.weight;
  Prefetcher ahead = shared;  // a local copy stays in registers
  i64 sums[T * kPanel] = {};
  // With one or two tokens memory is the limit, and whole rows read fastest.
  i64 width = T > 2 ? kChunk : w.codes.cols;
  for (i64 left = 0; left < w.codes.cols; left += width)
    for (i64 row = 0; row < count; row += R)
      for (i64 k = left; k < std::min(left + width, w.codes.cols); k += kChunk) {
        const uint8_t* rows[R];
        UNROLL for (int r = 0; r < R; r++) rows[r] = row_codes(w, first + std::min(row + r, count - 1)) + k;
        tile<R, T>(rows, x.codes + token * x.stride + k, x.stride, std::min(kChunk, w.codes.cols - k), sums + row,
                   ahead);
      }
  for (int t = 0; t < T; t++) emit(call, token + t, first, count, sums + t * kPanel, x.scales[token + t]);
  shared = ahead;
}

inline Status run(const LinearCall& call, const Tokens& x, i64 begin, i64 end) {
  i64 tokens = call.x.rows;
  for (i64 first = begin; first < end; first += kPanel) {
    i64 count = std::min(kPanel, end - first);
    Prefetcher ahead = {uintptr_t(row_codes(call.weight, first)), 4 * kStep};
    if (tokens > 2) {
      ahead.address += kPanel * call.weight.codes.stride;
      ahead.step = ceil_div(2 * kStep, ceil_div(tokens, kTokens));
    } else {
      ahead.address += std::max<i64>(4 * call.weight.codes.stride, 4096);
    }
    i64 token = 0;
    for (; token + kTokens <= tokens; token += kTokens) panel<2, kTokens>(call, x, token, first, count, ahead);
    if (tokens - token == 3) panel<2, 3>(call, x, token, first, count, ahead);
    if (tokens - token == 2) panel<4, 2>(call, x, token, first, count, ahead);
    if (tokens - token == 1) panel<4, 1>(call, x, token, first, count, ahead);
  }
  return kOk;
}

}  // namespace integer_matmul
