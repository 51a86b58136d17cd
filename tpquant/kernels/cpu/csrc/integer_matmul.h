// int8 weights times integer tokens, summed exactly as dot products. On x86, blocked_matmul.h takes many tokens.
#pragma once
#include "weights.h"

namespace integer_matmul {

// 128 steps of two products of at most 2^22 keep every lane below 2^30.
constexpr i64 kChunk = 128 * kStep;
constexpr i64 kPanel = 32;                                // weight rows that stay in cache while the tokens pass
constexpr int kTokens = 6, kRows = simd::kRegisters / 8;  // a tile of these fills the registers
constexpr int kStreamed = 4;                              // up to so many tokens, memory is the limit

// How tokens of each type are multiplied by the weights. kShift is what loading adds to each weight.
template <typename Code>
struct Products;

template <>
struct Products<int16_t> {
  static constexpr i64 kWidth = kStep, kShift = 0;
  static INLINE auto weights(const uint8_t* codes) { return simd::load_int8(codes); }
  static INLINE auto add(simd::Shorts w, simd::Shorts x, simd::Ints sum) { return simd::mul_add(w, x, sum); }
};

#ifdef HAS_BYTE_PRODUCTS
using Narrowest = int8_t;
template <>
struct Products<int8_t> {
  static constexpr i64 kWidth = 2 * kStep, kShift = 128;
  static INLINE auto weights(const uint8_t* codes) { return simd::load_unsigned(codes); }
  static INLINE auto add(simd::Ints w, simd::Ints x, simd::Ints sum) { return simd::mul_add_bytes(w, x, sum); }
};
#else
using Narrowest = int16_t;  // AVX2's byte multiply saturates, and the ways around that are no faster
#endif

template <typename Code>
struct Tokens {
  const Code* codes;  // rows are zero-padded to whole steps
  i64 stride;
  const float* scales;
  const i64* starts;  // of each token's sums, which cancel the weights' shift
};

template <int R, int T, typename Code>
INLINE void step(const uint8_t* const* rows, i64 k, const Code* x, i64 x_stride, simd::Ints* acc) {
  simd::Shorts w[R];
  UNROLL for (int r = 0; r < R; r++) w[r] = Products<Code>::weights(rows[r] + k);
  UNROLL for (int t = 0; t < T; t++) {
    simd::Shorts token = simd::load(x + t * x_stride);
    UNROLL for (int r = 0; r < R; r++) acc[t * R + r] = Products<Code>::add(w[r], token, acc[t * R + r]);
  }
}

// The dot products of R weight rows and T tokens over `count` columns, as totals[token * R + row].
// before_line(k) runs once for each cache line of a row.
template <int R, int T, typename Code, typename BeforeLine>
INLINE void tile(const uint8_t* const* rows, const Code* x, i64 x_stride, i64 count, i64* totals,
                 BeforeLine before_line) {
  constexpr int kVectors = (R * T + 3) / 4 * 4;
  constexpr i64 kWidth = Products<Code>::kWidth;
  i64 whole = count / kWidth * kWidth, k = 0;
  uint8_t ends[R][kWidth];  // a ragged end is copied, so that nothing is read past the row
  const uint8_t* end_rows[R];
  for (int r = 0; r < R && whole < count; r++) memcpy(memset(ends[r], 0, kWidth), rows[r] + whole, count - whole);
  UNROLL for (int r = 0; r < R; r++) end_rows[r] = ends[r];
  simd::Ints acc[kVectors];
  UNROLL for (int i = 0; i < kVectors; i++) acc[i] = simd::zero_ints();
  if (whole < count) step<R, T>(end_rows, 0, x + whole, x_stride, acc);
  for (; k + 64 <= whole; k += 64) {
    before_line(k);
    UNROLL for (i64 i = 0; i < 64; i += kWidth) step<R, T>(rows, k + i, x + k + i, x_stride, acc);
  }
  for (; k < whole; k += kWidth) step<R, T>(rows, k, x + k, x_stride, acc);
  UNROLL for (int i = 0; i < kVectors; i += 4) simd::totals(acc + i, totals + i);
}

// All of a call's tokens, which are at most T, as the weight streams by.
template <int T, typename Code>
void few_tokens(const LinearCall& call, const Tokens<Code>& x, i64 begin, i64 end) {
  if constexpr (T > 1)
    if (call.tokens < T) return few_tokens<T - 1>(call, x, begin, end);
  constexpr int R = T <= 2 ? 4 : kRows;
  const Weight& w = call.weight;
  i64 sums[T][4];
  auto dot = [&](const i64* indices, i64 token, i64* out) {
    for (int t = 0; t < T && !token; t++) std::fill_n(sums[t], 4, x.starts[t]);
    for (i64 left = 0; left < w.inputs && !token; left += kChunk)
      for (int first = 0; first < 4; first += R) {
        const uint8_t* rows[R];
        i64 totals[R * T + 2];
        UNROLL for (int r = 0; r < R; r++) rows[r] = row_codes(w, indices[first + r]) + left;
        // Unless it is inlined at once, GCC finds that a function of prefetches does nothing, and drops it.
        tile<R, T>(rows, x.codes + left, x.stride, std::min(kChunk, w.inputs - left), totals,
                   [&](i64 k) __attribute__((always_inline)) { prefetch_streams<R>(rows, k); });
        UNROLL for (int i = 0; i < R * T; i++) sums[i / R][first + i % R] += totals[i];
      }
    std::copy_n(sums[token], 4, out);
  };
  in_four_streams<i64, T>(begin, end, T, dot, [&](i64 token, i64 row, i64 count, i64* run) {
    emit(call, token, row, count, run, x.scales[token]);
  });
}

// T tokens, or as many as are left, against `count` rows. Meanwhile it fetches Lines of the next panel at a time.
template <int T, int Lines, typename Code>
void panel(const LinearCall& call, const Tokens<Code>& x, i64 token, i64 first, i64 count, Prefetcher& shared) {
  if constexpr (T > 1)
    if (call.tokens - token < T) return panel<T - 1, Lines>(call, x, token, first, count, shared);
  const Weight& w = call.weight;
  Prefetcher ahead = shared;  // a local copy stays in registers
  i64 sums[T][kPanel];
  for (int t = 0; t < T; t++) std::fill_n(sums[t], kPanel, x.starts[token + t]);
  for (i64 left = 0; left < w.inputs; left += kChunk)
    for (i64 row = 0; row < count; row += kRows) {
      const uint8_t* rows[kRows];
      UNROLL for (int r = 0; r < kRows; r++) rows[r] = row_codes(w, first + std::min(row + r, count - 1)) + left;
      i64 totals[kRows * T + 2];
      tile<kRows, T>(rows, x.codes + token * x.stride + left, x.stride, std::min(kChunk, w.inputs - left), totals,
                     [&](i64) { ahead.advance<Lines>(); });
      UNROLL for (int i = 0; i < kRows * T; i++) sums[i / kRows][row + i % kRows] += totals[i];
    }
  for (int t = 0; t < T; t++) emit(call, token + t, first, count, sums[t], x.scales[token + t]);
  shared = ahead;
}

template <typename Code>
Status run(const LinearCall& call, const Tokens<Code>& x, i64 begin, i64 end) {
  // A tile of a nested weight is in the cache already, and only a panel fetches the next one.
  if (call.tokens && call.tokens <= (call.weight.upcoming ? 1 : kStreamed))
    return few_tokens<kStreamed>(call, x, begin, end), kOk;
  for (i64 first = begin; first < end && call.tokens; first += kPanel) {
    i64 count = std::min(kPanel, end - first), passes = ceil_div(call.tokens, kTokens);
    Prefetcher ahead = {upcoming_codes(call.weight, first + kPanel), ceil_div(64 * kRows, passes)};
    for (i64 token = 0; token < call.tokens; token += kTokens)
      if (passes < kRows)
        panel<kTokens, kRows>(call, x, token, first, count, ahead);
      else
        panel<kTokens, 1>(call, x, token, first, count, ahead);
  }
  return kOk;
}

}  // namespace integer_matmul
