// 4-bit weights times float activations.
#pragma once
#include "float_matmul.h"
#include "grouped_rows.h"

namespace grouped_floats {

using grouped::Layout, grouped::Row, simd::Floats, simd::kLanes;

constexpr i64 kVector = grouped::kPerVector<kU4>;

// What the codes stand for, as integers: E2M1's values are doubled.
template <Dtype Code>
INLINE simd::Table table() {
  static constexpr int8_t kIntegers[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  static constexpr int8_t kFloats[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return simd::table_of(Code == kU4 ? kIntegers : kFloats);
}
template <Dtype Code>
constexpr float kGain = simd::kTableGain * (Code == kU4 ? 1 : 0.5f);

// Puts a padded token in the order in which its codes are looked up: a vector for each place in a lane.
inline void arrange(const float* __restrict token, i64 width, float* __restrict out) {
  for (i64 k = 0; k < width; k += kVector)
    for (int lane = 0; lane < kLanes; lane++)
      UNROLL for (int place = 0; place < 8; place++) out[k + place * kLanes + lane] = token[k + lane * 8 + place];
}

// One token against four rows. `lane_sums` has the sum of the token's values in each lane, for the rows' shifts.
// The rows take turns, so that no sum waits for its last step.
template <Dtype Code>
INLINE void dot_rows(const Layout<Code>& layout, const Row<float>* rows, const float* x, const float* lane_sums,
                     float* out) {
  simd::Table values = table<Code>();
  simd::Ints lane_cells = simd::load(layout.lane_cells);
  Floats total[4];
  UNROLL for (int r = 0; r < 4; r++) total[r] = simd::splat(0);
  for (i64 k = 0; k < layout.width; k += kVector) {
    grouped::prefetch_codes<Code>(rows, k);
    i64 cell = k >> layout.cell_bits;
    simd::Ints codes[4];
    Floats sums[4];
    UNROLL for (int r = 0; r < 4; r++) codes[r] = simd::load_codes(rows[r].codes + (k >> 1));
    UNROLL for (int place = 0; place < 8; place++) {
      Floats token = simd::load(x + k + place * kLanes);
      UNROLL for (int r = 0; r < 4; r++) {
        Floats weights = simd::look_up(values, codes[r], place);
        sums[r] = place ? simd::mul_add(weights, token, sums[r]) : simd::mul(weights, token);
      }
    }
    UNROLL for (int r = 0; r < 4; r++) {
      total[r] = simd::mul_add(sums[r], simd::spread(rows[r].scales + cell, lane_cells), total[r]);
      if constexpr (Code == kU4)
        total[r] =
            simd::mul_add(simd::load(lane_sums + (k >> 3)), simd::spread(rows[r].shifts + cell, lane_cells), total[r]);
    }
  }
  simd::totals(total, out);
}

template <Dtype Code>
Status few_tokens(const LinearCall& call, const Layout<Code>& layout, const float_matmul::Tokens& x, i64 begin,
                  i64 end) {
  i64 width = layout.width;
  grouped::Readers<Code, float> readers(call.weight, layout);
  Scratch<float> scaled(call.tokens * width), lane_sums(call.tokens * width / 8);
  if (!readers.have_memory() || !scaled.data || !lane_sums.data) return kOutOfMemory;
  // Each token is brought near 1 by a power of two, so that a sum of bare codes cannot overflow.
  float sizes[kFewTokens];
  for (i64 token = 0; token < call.tokens; token++) {
    const float* values = x.values + token * x.stride;
    sizes[token] = std::ldexp(1.f, std::clamp((peak_bits(values, width) >> 23) - 127, -100, 100));
    Floats factor = simd::splat(1 / sizes[token]), gain = simd::splat(kGain<Code>);
    for (i64 k = 0; k < width; k += kVector) {
      Floats sum = simd::splat(0);
      for (i64 at = k; at < k + kVector; at += kLanes) {
        Floats near_one = simd::mul(simd::load(values + at), factor);
        simd::store(scaled.data + token * width + at, simd::mul(near_one, gain));
        sum = simd::add(sum, near_one);
      }
      simd::store(lane_sums.data + (token * width + k) / 8, sum);
    }
  }
  Row<float> rows[4];
  auto dot = [&](const i64* indices, i64 token, float* out) {
    UNROLL for (int r = 0; r < 4; r++) if (token == 0) rows[r] = readers.of[r].fetch(indices[r]);
    dot_rows(layout, rows, scaled.data + token * width, lane_sums.data + token * width / 8, out);
  };
  in_four_streams<float>(begin, end, call.tokens, dot, [&](i64 token, i64 row, i64 count, float* out) {
    for (i64 i = 0; i < count; i++) out[i] *= sizes[token];
    emit(call, token, row, count, out);
  });
  return kOk;
}

// Columns [left, right) of one row, in the order of `arrange`.
template <Dtype Code>
INLINE void dequantize(const Layout<Code>& layout, const Row<float>& row, i64 left, i64 right, float* out) {
  simd::Table values = table<Code>();
  simd::Ints lane_cells = simd::load(layout.lane_cells);
  for (i64 k = left; k < right; k += kVector) {
    simd::Ints codes = simd::load_codes(row.codes + (k >> 1));
    i64 cell = k >> layout.cell_bits;
    Floats scale = simd::spread(row.scales + cell, lane_cells), shift = simd::spread(row.shifts + cell, lane_cells);
    UNROLL for (int place = 0; place < 8; place++) {
      Floats value = simd::look_up(values, codes, place);
      if constexpr (kGain<Code> != 1) value = simd::mul(value, simd::splat(kGain<Code>));
      simd::store(out + k - left + place * kLanes, simd::mul_add(value, scale, shift));
    }
  }
}

template <Dtype Code>
Status run(const LinearCall& call, const Layout<Code>& layout, const float_matmul::Tokens& x, i64 begin, i64 end) {
  if (call.tokens <= kFewTokens) return few_tokens(call, layout, x, begin, end);
  grouped::Reader<Code, float> reader(call.weight, layout);
  if (!reader.has_memory()) return kOutOfMemory;
  return float_matmul::many_tokens(call, x, layout.width, begin, end, [&](i64 row, i64 left, i64 right, float* out) {
    dequantize(layout, reader.fetch(row), left, right, out);
  });
}

}  // namespace grouped_floats
