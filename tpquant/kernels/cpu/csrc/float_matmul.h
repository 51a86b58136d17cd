// 8-bit weights times float activations. At most one small panel of the weight ever exists as floats.
#pragma once
#include "weights.h"

namespace float_matmul {

using simd::Floats, simd::kGain, simd::kLanes;

struct Tokens {
  const float* values;  // rows are followed by a step of zeros, and padded with rows to a multiple of 4
  i64 stride;
};

INLINE Blocks column_blocks(const Weight& w) { return {w.inputs, w.spec.col_block, w.spec.col_offset}; }

// Decodes fewer codes than a step, and reads nothing past them.
template <Dtype Code>
INLINE void decode_end(const uint8_t* codes, i64 count, Floats& low, Floats& high) {
  uint8_t padded[kStep] = {};
  simd::decode<Code>((uint8_t*)memcpy(padded, codes, count), low, high);
}

// Adds `Count` columns of four rows, from column k on, to acc.
template <Dtype Code, i64 Count>
INLINE void steps(const uint8_t* const* rows, i64 k, const float* x, Floats* acc) {
  UNROLL for (i64 i = 0; i < Count; i += kStep) {
    Floats x_low = simd::load(x + k + i), x_high = simd::load(x + k + i + kLanes), low, high;
    UNROLL for (int r = 0; r < 4; r++) {
      simd::decode<Code>(rows[r] + k + i, low, high);
      acc[r] = simd::mul_add(low, x_low, acc[r]);
      acc[r + 4] = simd::mul_add(high, x_high, acc[r + 4]);
    }
  }
}

// One token against four rows, straight from the codes.
template <Dtype Code>
INLINE void dot_rows(const Weight& w, const i64* indices, const float* x, float* out) {
  const uint8_t *rows[4], *exponents[4];
  RowScales scales[4];
  Floats total[4];
  UNROLL for (int r = 0; r < 4; r++) {
    rows[r] = row_codes(w, indices[r]);
    scales[r] = RowScales(w, indices[r]);
    exponents[r] = scales[r].address();
    __builtin_prefetch(scales[r].address() + 256);
    total[r] = simd::splat(0);
  }
  Blocks blocks = column_blocks(w);
  i64 block = 0, k = 0;
  // MX: blocks this short cannot afford the loops below.
  if (w.scale_dtype == kE8M0 && w.scale_col_stride == 1 && blocks.block == 32 && !blocks.offset)
    for (; k + 64 <= blocks.size; k += 64, block += 2) {
      prefetch_streams(rows, k);
      UNROLL for (i64 half = 0; half < 2; half++) {
        Floats xs[32 / kLanes], low, high;
        UNROLL for (int v = 0; v < 32 / kLanes; v++) xs[v] = simd::load(x + k + 32 * half + v * kLanes);
        UNROLL for (int r = 0; r < 4; r++) {
          Floats sum;
          UNROLL for (int v = 0; v < 32 / kLanes; v += 2) {
            simd::decode<Code>(rows[r] + k + 32 * half + v * kLanes, low, high);
            sum = simd::mul_add(high, xs[v + 1], v ? simd::mul_add(low, xs[v], sum) : simd::mul(low, xs[v]));
          }
          total[r] = simd::mul_add(sum, simd::splat(kE8M0Values.of[exponents[r][block + half]]), total[r]);
        }
      }
    }
  for (; k < blocks.size; block++) {
    Floats acc[8];
    UNROLL for (int i = 0; i < 8; i++) acc[i] = simd::splat(0);
    i64 stop = blocks.stop(block);
    for (; k + 64 <= stop; k += 64) {
      prefetch_streams(rows, k);
      steps<Code, 64>(rows, k, x, acc);
    }
    for (; k + kStep <= stop; k += kStep) steps<Code, kStep>(rows, k, x, acc);
    if (__builtin_expect(k < stop, 0)) {
      float end[kStep] = {};
      std::copy(x + k, x + stop, end);
      UNROLL for (int r = 0; r < 4; r++) {
        Floats low, high;
        decode_end<Code>(rows[r] + k, stop - k, low, high);
        acc[r] = simd::mul_add(high, simd::load(end + kLanes), simd::mul_add(low, simd::load(end), acc[r]));
      }
      k = stop;
    }
    UNROLL for (int r = 0; r < 4; r++) total[r] =
        simd::mul_add(simd::add(acc[r], acc[r + 4]), simd::splat(*scales[r].at(block)), total[r]);
  }
  simd::totals(total, out);
}

template <Dtype Code>
Status few_tokens(const LinearCall& call, const Tokens& x, i64 begin, i64 end) {
  // Decoded codes are far from their true size. Each token is scaled to match, by a power of two and so
  // without rounding, which keeps the products in float's normal range.
  Scratch<float> scaled(call.tokens * x.stride);
  if (!scaled.data) return kOutOfMemory;
  double gains[kFewTokens];
  for (i64 token = 0; token < call.tokens; token++) {
    const float* values = x.values + token * x.stride;
    int exponent = std::clamp((peak_bits(values, x.stride) >> 23) - 127, -20, 100);
    float factor = std::ldexp(kGain<Code>, -exponent - 20);
    for (i64 k = 0; k < x.stride; k++) scaled.data[token * x.stride + k] = values[k] * factor;
    gains[token] = double(kGain<Code>) / factor;
  }
  auto dot = [&](const i64* rows, i64 token, float* out) {
    dot_rows<Code>(call.weight, rows, scaled.data + token * x.stride, out);
  };
  in_four_streams<float>(begin, end, call.tokens, dot, [&](i64 token, i64 row, i64 count, float* out) {
    for (i64 i = 0; i < count; i++) out[i] *= gains[token];
    emit(call, token, row, count, out);
  });
  return kOk;
}

constexpr int kRows = simd::kRegisters * 3 / 16;
constexpr i64 kPanel = 48, kChunk = 768, kTokenBlock = 512;
constexpr i64 kPanelStride = kChunk + kStep;  // off a power of two, and room for a ragged step

// Columns [left, right) of one row as scaled floats, then zeros to the end of the step.
template <Dtype Code>
INLINE void dequantize(const Weight& w, i64 row, i64 left, i64 right, float* out) {
  const uint8_t* codes = row_codes(w, row);
  RowScales scales(w, row);
  Blocks blocks = column_blocks(w);
  for (i64 block = blocks.index(left), k = left; k < right; block++) {
    Floats scale = simd::splat(*scales.at(block)), gain = simd::splat(kGain<Code>), low, high;
    i64 stop = std::min(right, blocks.stop(block));
    for (; k < stop; k += kStep) {
      if (k + kStep <= stop)
        simd::decode<Code>(codes + k, low, high);
      else
        decode_end<Code>(codes + k, stop - k, low, high);
      simd::store(out + k - left, simd::mul(simd::mul(low, gain), scale));
      simd::store(out + k - left + kLanes, simd::mul(simd::mul(high, gain), scale));
    }
    k = stop;
  }
  std::fill(out + right - left, out + round_up(right - left, kStep), 0.f);
}

// Adds the dot products of kRows dequantized rows and four tokens to sums[token][row].
INLINE void tile(const float* rows, const float* x, i64 x_stride, i64 count, float* sums, Prefetcher& ahead) {
  Floats acc[4 * kRows];
  UNROLL for (int i = 0; i < 4 * kRows; i++) acc[i] = simd::splat(0);
#pragma GCC unroll 1  // all registers are in use, and unrolling spills them
  for (i64 k = 0; k < count; k += kLanes) {
    ahead.advance();
    Floats w[kRows];
    UNROLL for (int r = 0; r < kRows; r++) w[r] = simd::load(rows + r * kPanelStride + k);
    UNROLL for (int t = 0; t < 4; t++) {
      Floats token = simd::load(x + t * x_stride + k);
      UNROLL for (int r = 0; r < kRows; r++) acc[t * kRows + r] = simd::mul_add(w[r], token, acc[t * kRows + r]);
    }
  }
  float totals[4 * kRows];
  UNROLL for (int i = 0; i < 4 * kRows; i += 4) simd::totals(acc + i, totals + i);
  UNROLL for (int i = 0; i < 4 * kRows; i++) sums[i / kRows * kPanel + i % kRows] += totals[i];
}

// fill(row, left, right, out) dequantizes a part of a row that is `width` long.
template <typename Fill>
Status many_tokens(const LinearCall& call, const Tokens& x, i64 width, i64 begin, i64 end, Fill fill) {
  const Weight& w = call.weight;
  Scratch<float> panel(kPanel * kPanelStride), sums(kTokenBlock * kPanel);
  if (!panel.data || !sums.data) return kOutOfMemory;
  for (i64 top = 0; top < call.tokens; top += kTokenBlock)
    for (i64 first = begin; first < end; first += kPanel) {
      i64 tokens = std::min(kTokenBlock, call.tokens - top), count = std::min(kPanel, end - first);
      Prefetcher ahead = {row_address(w, first + count), ceil_div(kRows * kLanes, ceil_div(tokens, 4))};
      std::fill_n(sums.data, round_up(tokens, 4) * kPanel, 0.f);
      for (i64 left = 0; left < width; left += kChunk) {
        i64 right = std::min(left + kChunk, width);
        for (i64 row = 0; row < round_up(count, kRows); row++)
          fill(first + std::min(row, count - 1), left, right, panel.data + row * kPanelStride);
        for (i64 token = 0; token < tokens; token += 4)
          for (i64 row = 0; row < count; row += kRows)
            tile(panel.data + row * kPanelStride, x.values + (top + token) * x.stride + left, x.stride, right - left,
                 sums.data + token * kPanel + row, ahead);
      }
      for (i64 token = 0; token < tokens; token++) emit(call, top + token, first, count, sums.data + token * kPanel);
    }
  return kOk;
}

template <Dtype Code>
Status run(const LinearCall& call, const Tokens& x, i64 begin, i64 end) {
  if (call.tokens <= kFewTokens) return few_tokens<Code>(call, x, begin, end);
  return many_tokens(call, x, call.weight.inputs, begin, end, [&](i64 row, i64 left, i64 right, float* out) {
    dequantize<Code>(call.weight, row, left, right, out);
  });
}

}  // namespace float_matmul
