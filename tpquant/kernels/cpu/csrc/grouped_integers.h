// Grouped weights times integer activations, summed exactly in units: see formats/units.py.
#pragma once
#include "grouped_rows.h"
#include "integer_matmul.h"

namespace grouped_integers {

using grouped::kPerByte, grouped::kPerVector, grouped::Layout, simd::Ints, simd::kLanes, simd::Shorts;
using integer_matmul::kPanel, integer_matmul::kRows, integer_matmul::kTokens;
using Row = grouped::Row<int32_t>;

template <Dtype Code>
constexpr int kPlaces = 2 * kPerByte<Code>;  // the codes in an int16

// With many tokens, each code is multiplied by its scale ahead, and int32 lanes add up whole pieces of a row. How long
// a piece may be depends on the sizes of both sides.
constexpr int kLevels = 3;
constexpr i64 kPieces[kLevels] = {4096, 1024, 128};
constexpr i64 kLargestLane = (1 << 30) - 1;  // for simd::totals
struct Loads {
  i64 of[kLevels];  // the greatest sum of a token's magnitudes that add up in one lane, within a piece of each length
};

struct Tokens {
  int16_t* codes;  // in the order of `arrange`, and then a pair for each lane: its sum, negated and split in two
  i64 stride;
  float* scales;
  Loads* loads;
};

// Puts a padded token in the order in which its codes are unpacked: a vector for each place in an int16.
template <Dtype Code>
inline void arrange(const float* __restrict token, i64 width, int16_t* __restrict out) {
  constexpr int kCount = kPlaces<Code>;
  for (i64 k = 0; k < width; k += kPerVector<Code>) {
    int16_t natural[kPerVector<Code>];
    for (int i = 0; i < kPerVector<Code>; i++) natural[i] = int16_t(int32_t(token[k + i]));
#pragma GCC unroll 1  // so that it is vectorized instead
    for (int word = 0; word < kStep; word++)
      UNROLL for (int place = 0; place < kCount; place++) out[k + place * kStep + word] =
          natural[word * kCount + place];
    if constexpr (Code == kI8) continue;
    int16_t* lane_sums = out + width + k / kCount;
#pragma GCC unroll 1
    for (int word = 0; word < kStep; word += 2) {
      int32_t sum = 0;
      UNROLL for (int place = 0; place < kCount; place++) sum -=
          out[k + place * kStep + word] + out[k + place * kStep + word + 1];
      lane_sums[word] = sum & (grouped::kZeroSplit - 1);
      lane_sums[word + 1] = (sum - lane_sums[word]) / grouped::kZeroSplit;
    }
  }
}

inline Loads loads_of(const int16_t* codes, i64 width) {
  Loads loads = {};
  int32_t sums[kLevels][kStep] = {};
  for (i64 k = 0; k < width; k += kPieces[kLevels - 1]) {
    int32_t piece_sums[kStep] = {};
    for (i64 at = k; at < std::min(width, k + kPieces[kLevels - 1]); at += kStep)
#pragma GCC unroll 1
      for (int word = 0; word < kStep; word++) piece_sums[word] += std::abs(codes[at + word]);
    UNROLL for (int level = 0; level < kLevels; level++) {
      int32_t kept = k % kPieces[level] ? -1 : 0, peak = 0;
#pragma GCC unroll 1
      for (int word = 0; word < kStep; word++)
        peak = std::max(peak, sums[level][word] = (sums[level][word] & kept) + piece_sums[word]);
      loads.of[level] = std::max<i64>(loads.of[level], 2 * peak);  // a lane takes two words
    }
  }
  return loads;
}

// One token against four rows, straight from the codes. The rows take turns, so that no sum waits for its last step.
template <Dtype Code>
INLINE void dot_rows(const Layout<Code>& layout, const Row* rows, const int16_t* x, i64* out) {
  Ints lane_cells = simd::load(layout.lane_cells);
  simd::Longs total[4];
  UNROLL for (int r = 0; r < 4; r++) total[r] = simd::zero_longs();
  const int16_t* lane_sums = x + layout.width;
  for (i64 k = 0, at = 0; k < layout.width; k += kPerVector<Code>, at += 4 * kLanes, lane_sums += kStep) {
    grouped::prefetch_codes<Code>(rows, k);
    i64 cell = k >> layout.cell_bits;
    Ints codes[4], sums[4];
    UNROLL for (int r = 0; r < 4; r++) codes[r] = simd::load_codes(rows[r].codes + at);
    UNROLL for (int place = 0; place < kPlaces<Code>; place++) {
      Shorts token = simd::load(x + k + place * kStep);
      UNROLL for (int r = 0; r < 4; r++) {
        Shorts weights = simd::codes_at<Code>(codes[r], place);
        sums[r] = place ? simd::add_products(weights, token, sums[r]) : simd::products(weights, token);
      }
    }
    UNROLL for (int r = 0; r < 4; r++) {
      if constexpr (Code != kI8) {
        Shorts zero_points = simd::as_shorts(simd::spread(rows[r].shifts + cell, lane_cells));
        sums[r] = simd::add_products(zero_points, simd::load(lane_sums), sums[r]);
      }
      total[r] = simd::mul_add_pairs(sums[r], simd::spread(rows[r].scales + cell, lane_cells), total[r]);
    }
  }
  UNROLL for (int r = 0; r < 4; r++) out[r] = simd::total(total[r]);
}

// Any rows and up to kFewTokens tokens.
template <Dtype Code>
void from_codes(const LinearCall& call, const Layout<Code>& layout, grouped::Readers<Code, int32_t>& readers,
                const Tokens& x, i64 first_token, i64 tokens, i64 begin, i64 end) {
  Row rows[4];
  auto dot = [&](const i64* indices, i64 token, i64* out) {
    UNROLL for (int r = 0; r < 4; r++) if (token == 0) rows[r] = readers.of[r].fetch(indices[r]);
    dot_rows(layout, rows, x.codes + (first_token + token) * x.stride, out);
  };
  in_four_streams<i64>(begin, end, tokens, dot, [&](i64 token, i64 row, i64 count, i64* sums) {
    emit(call, first_token + token, row, count, sums, x.scales[first_token + token]);
  });
}

// Rows of int4 as int16: each is `(code - zero point) * scale`, without the low zeros that all of a row's scales have.
struct Panel {
  i64 stride;
  Scratch<int16_t> values;
  Scratch<int32_t> pairs;  // one row's scales and zero points times scales, each twice as an int16
  int dropped_bits[kPanel];
  i64 peaks[kPanel];  // no value of the row is larger; kLargestLane + 1 if they do not fit

  explicit Panel(const Layout<kU4>& layout)
      : stride(layout.width + kStep), values(kPanel * stride), pairs(2 * (layout.cells + 2 * kLanes)) {
    if (pairs.data) std::fill_n(pairs.data, 2 * (layout.cells + 2 * kLanes), 0);
  }

  INLINE void fill(const Layout<kU4>& layout, const Row& row, i64 index) {
    i64 cells = layout.cells;
    uint32_t all_bits = 0, largest = 0;  // a negative scale counts as huge
    for (i64 cell = 0; cell < cells; cell++)
      all_bits |= row.scales[cell], largest = std::max<uint32_t>(largest, row.scales[cell]);
    int dropped = dropped_bits[index] = all_bits ? __builtin_ctz(all_bits) : 0;
    peaks[index] = 15 * i64(largest >> dropped);
    if (peaks[index] > INT16_MAX || largest > INT32_MAX) return (void)(peaks[index] = kLargestLane + 1);

    int32_t* __restrict scales = pairs.data, * __restrict zeros = scales + cells + 2 * kLanes;
    for (i64 cell = 0; cell < cells; cell++) {
      scales[cell] = (row.scales[cell] >> dropped) * 0x10001;
      zeros[cell] = scales[cell] * (row.shifts[cell] & 15);
    }
    Ints lane_cells = simd::load(layout.lane_cells);
    int16_t* out = values.data + index * stride;
    for (i64 k = 0, width = layout.width, cell_bits = layout.cell_bits; k < width; k += kPerVector<kU4>) {
      Ints codes = simd::load_codes(row.codes + (k >> 1));
      Shorts scale = simd::as_shorts(simd::spread(scales + (k >> cell_bits), lane_cells));
      Shorts zero = simd::as_shorts(simd::spread(zeros + (k >> cell_bits), lane_cells));
      UNROLL for (int place = 0; place < 4; place++)
          simd::store(out + k + place * kStep, simd::mul_sub(simd::codes_at<kU4>(codes, place), scale, zero));
    }
  }
};

// The dot products of kRows rows of a panel and T tokens over `count` columns, as totals[token * kRows + row].
template <int T>
INLINE void tile(const int16_t* rows, i64 stride, const int16_t* x, i64 x_stride, i64 count, i64* totals,
                 Prefetcher& ahead) {
  constexpr int kVectors = (kRows * T + 3) / 4 * 4;
  Ints acc[kVectors];
  UNROLL for (int i = 0; i < kVectors; i++) acc[i] = simd::zero_ints();
  for (i64 left = 0; left < count; left += 2 * kStep) {
    ahead.advance();
    UNROLL for (i64 k = left; k < left + 2 * kStep; k += kStep) {
      Shorts w[kRows];
      UNROLL for (int r = 0; r < kRows; r++) w[r] = simd::load(rows + r * stride + k);
      UNROLL for (int t = 0; t < T; t++) {
        Shorts token = simd::load(x + t * x_stride + k);
        UNROLL for (int r = 0; r < kRows; r++) acc[t * kRows + r] = simd::mul_add(w[r], token, acc[t * kRows + r]);
      }
    }
  }
  UNROLL for (int i = 0; i < kVectors; i += 4) simd::totals(acc + i, totals + i);
}

// T tokens, or as many as are left, against the `count` rows of a panel. Returns a bit for each row that was too large.
template <int T>
uint64_t from_panel(const LinearCall& call, const Panel& panel, i64 width, const Tokens& x, i64 token, i64 first,
                    i64 count, Prefetcher& shared) {
  if constexpr (T > 1)
    if (call.tokens - token < T) return from_panel<T - 1>(call, panel, width, x, token, first, count, shared);
  Prefetcher ahead = shared;  // a local copy stays in registers
  Loads loads = {};
  for (int t = 0; t < T; t++)
    for (int level = 0; level < kLevels; level++)
      loads.of[level] = std::max({i64(1), loads.of[level], x.loads[token + t].of[level]});
  i64 sums[T][kPanel] = {};
  uint64_t left_out = 0;
  for (i64 row = 0; row < count; row += kRows) {
    i64 peak = 0;
    for (i64 r = row; r < std::min(row + kRows, count); r++)
      if (panel.peaks[r] * loads.of[kLevels - 1] > kLargestLane)
        left_out |= uint64_t(1) << r;
      else
        peak = std::max(peak, panel.peaks[r]);
    int level = 0;
    while (peak * loads.of[level] > kLargestLane) level++;
    for (i64 left = 0; peak && left < width; left += kPieces[level]) {
      i64 totals[kRows * T + 2];
      tile<T>(panel.values.data + row * panel.stride + left, panel.stride, x.codes + token * x.stride + left, x.stride,
              std::min(kPieces[level], width - left), totals, ahead);
      UNROLL for (int i = 0; i < kRows * T; i++) sums[i / kRows][row + i % kRows] += totals[i];
    }
  }
  for (int t = 0; t < T; t++) {
    for (i64 row = 0; row < count; row++) sums[t][row] = i64(uint64_t(sums[t][row]) << panel.dropped_bits[row]);
    emit(call, token + t, first, count, sums[t], x.scales[token + t]);
  }
  shared = ahead;
  return left_out;
}

template <Dtype Code>
Status run(const LinearCall& call, const Layout<Code>& layout, const Tokens& x, i64 begin, i64 end) {
  grouped::Readers<Code, int32_t> readers(call.weight, layout);
  if (!readers.have_memory()) return kOutOfMemory;
  auto without_a_panel = [&](i64 token, i64 stop, i64 first, i64 count) {
    for (; token < stop; token += kFewTokens)
      from_codes(call, layout, readers, x, token, std::min(kFewTokens, stop - token), first, first + count);
  };
  if (call.tokens <= kFewTokens) return without_a_panel(0, call.tokens, begin, end - begin), kOk;

  if constexpr (Code == kI8) {  // float32 scales have too many bits for a panel
    for (i64 first = begin; first < end; first += kPanel)
      without_a_panel(0, call.tokens, first, std::min(kPanel, end - first));
  } else {
    Panel panel(layout);
    if (!panel.values.data || !panel.pairs.data) return kOutOfMemory;
    for (i64 first = begin; first < end; first += kPanel) {
      i64 count = std::min(kPanel, end - first), passes = ceil_div(call.tokens, kTokens);
      for (i64 row = 0; row < count; row++) panel.fill(layout, readers.of[0].fetch(first + row), row);
      Prefetcher ahead = {row_address(call.weight, first + kPanel), ceil_div(kStep * kRows, passes)};
      for (i64 token = 0; token < call.tokens; token += kTokens) {
        uint64_t left_out = from_panel<kTokens>(call, panel, layout.width, x, token, first, count, ahead);
        for (i64 row = 0; left_out >> row; row += 4)
          if (left_out >> row & 15)
            without_a_panel(token, std::min(token + kTokens, call.tokens), first + row, std::min<i64>(4, count - row));
      }
    }
  }
  return kOk;
}

}  // namespace grouped_integers
