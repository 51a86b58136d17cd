// int8 weights times integer activations, summed exactly. int8 activations run as int16 ones:
// AVX2's byte multiply saturates, and the ways around that are no faster.
#pragma once
#include "weights.h"

namespace integer_matmul {

// 128 steps of two products of at most 2^22 keep every lane below 2^30.
constexpr i64 kChunk = 128 * kStep;
constexpr i64 kPanel = 32;  // weight rows that stay in cache while the tokens pass
constexpr i64 kTokens = 6;  // with two rows, this fills AVX2's registers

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

// The products of R weight rows and T tokens over `count` columns, as totals[token * R + row].
// before_line(k) runs once for each cache line of a row.
template <int R, int T, typename BeforeLine>
INLINE void tile(const uint8_t* const* rows, const int16_t* x, i64 x_stride, i64 count, i64* totals,
                 BeforeLine before_line) {
  constexpr int kVectors = (R * T + 3) / 4 * 4;
  simd::Ints acc[kVectors];
  UNROLL for (int i = 0; i < kVectors; i++) acc[i] = simd::zero_ints();
  i64 whole = count / kStep * kStep, k = 0;
  if (whole < count) {  // a ragged end is copied, so that nothing is read past the row
    uint8_t ends[R][kStep] = {};
    const uint8_t* end_rows[R];
    for (int r = 0; r < R; r++) end_rows[r] = (uint8_t*)memcpy(ends[r], rows[r] + whole, count - whole);
    step<R, T>(end_rows, 0, x + whole, x_stride, acc);
  }
  for (; k + 64 <= whole; k += 64) {
    before_line(k);
    UNROLL for (i64 i = 0; i < 64; i += kStep) step<R, T>(rows, k + i, x + k + i, x_stride, acc);
  }
  for (; k < whole; k += kStep) step<R, T>(rows, k, x + k, x_stride, acc);
  UNROLL for (int i = 0; i < kVectors; i += 4) simd::totals(acc + i, totals + i);
}

inline void one_token(const LinearCall& call, const Tokens& x, i64 begin, i64 end) {
  const Weight& w = call.weight;
  auto dot = [&](const i64* indices, i64, i64* out) {
    std::fill_n(out, 4, 0);
    for (i64 left = 0; left < w.inputs; left += kChunk) {
      const uint8_t* rows[4];
      i64 totals[4];
      UNROLL for (int r = 0; r < 4; r++) rows[r] = row_codes(w, indices[r]) + left;
      tile<4, 1>(rows, x.codes + left, 0, std::min(kChunk, w.inputs - left), totals,
                 [&](i64 k) { prefetch_streams(rows, k); });
      UNROLL for (int r = 0; r < 4; r++) out[r] += totals[r];
    }
  };
  in_four_streams<i64>(begin, end, 1, dot,
                       [&](i64, i64 row, i64 count, i64* sums) { emit(call, 0, row, count, sums, x.scales[0]); });
}

// T tokens, or as many as are left, against `count` rows.
template <int T>
void panel(const LinearCall& call, const Tokens& x, i64 token, i64 first, i64 count, Prefetcher& shared) {
  if constexpr (T > 1)
    if (call.tokens - token < T) return panel<T - 1>(call, x, token, first, count, shared);
  const Weight& w = call.weight;
  Prefetcher ahead = shared;  // a local copy stays in registers
  i64 sums[T][kPanel] = {};
  for (i64 left = 0; left < w.inputs; left += kChunk)
    for (i64 row = 0; row < count; row += 2) {
      const uint8_t* rows[2] = {row_codes(w, first + row) + left,
                                row_codes(w, first + std::min(row + 1, count - 1)) + left};
      i64 totals[2 * T + 2];
      tile<2, T>(rows, x.codes + token * x.stride + left, x.stride, std::min(kChunk, w.inputs - left), totals,
                 [&](i64) { ahead.advance(); });
      UNROLL for (int i = 0; i < 2 * T; i++) sums[i / 2][row + i % 2] += totals[i];
    }
  for (int t = 0; t < T; t++) emit(call, token + t, first, count, sums[t], x.scales[token + t]);
  shared = ahead;
}

inline Status run(const LinearCall& call, const Tokens& x, i64 begin, i64 end) {
  if (call.tokens == 1) return one_token(call, x, begin, end), kOk;
  for (i64 first = begin; first < end && call.tokens; first += kPanel) {
    Prefetcher ahead = {uintptr_t(row_codes(call.weight, first + kPanel)),
                        ceil_div(128, ceil_div(call.tokens, kTokens))};
    for (i64 token = 0; token < call.tokens; token += kTokens)
      panel<kTokens>(call, x, token, first, std::min(kPanel, end - first), ahead);
  }
  return kOk;
}

}  // namespace integer_matmul
