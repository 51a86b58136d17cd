// Nested 4-bit weights, which formats/nested.py describes.
//
// A few tokens are multiplied by the codes as they are stored. For more, a tile of rows is expanded to int8 for the
// 8-bit kernels.
#pragma once
#include "grouped_rows.h"

namespace nested {

using Layout = grouped::Layout<kU4>;

constexpr i64 kCell = 32;  // the codes that the vector kernels give one pair
constexpr i64 kPerVector = grouped::kPerVector<kU4>, kVectorBytes = kPerVector / 2;
constexpr i64 kAhead = 1024;  // bytes of codes that are prefetched in each stream
// Each vector of codes adds less than 2^20 to a lane, which must stay below 2^30.
constexpr i64 kWidestDirect = 1024 * kPerVector;

INLINE bool has_whole_cells(const Weight& w) { return w.spec.col_block % kCell == 0; }
INLINE i64 padded_cells(const Layout& layout) { return round_up(layout.width / kCell, kStep); }

// The call for the int8 weight that this one stands for, but with no codes. It is enough to finish sums.
inline LinearCall as_int8(const LinearCall& call) {
  LinearCall result = call;
  Weight& w = result.weight;
  w.scale = w.extra, w.scale_dtype = kF32, w.scale_row_stride = w.extra_row_stride, w.scale_col_stride = 0;
  w.dtype = kI8, w.spec.extra = kNoExtra, w.spec.col_block = w.spec.col_offset = w.first_code = 0;
  return result;
}

struct Row {
  const uint8_t* codes;
  const int16_t* pairs;  // one for each cell, and then anything up to a whole vector
};

// Hands out rows whose groups are whole cells. A row is good until the next call.
class Reader {
 public:
  Reader(const Weight& w, const Layout& layout) : w(w), layout(layout), codes(w, layout), copy(padded_cells(layout)) {
    if (w.spec.col_block == kCell && w.scale_col_stride == 1 && layout.groups)
      last_in_place = first_pair(w.outputs - 1) + layout.groups - padded_cells(layout);
    if (w.spec.row_block != 1 || w.row_stride % 2 || !(first_codes = codes.in_place(0))) return;
    easy_rows = w.outputs;
    while (easy_rows && !(codes.in_place(easy_rows - 1) && first_pair(easy_rows - 1) <= last_in_place))
      easy_rows = w.outputs - easy_rows < kMostHardRows ? easy_rows - 1 : 0;
  }

  bool has_memory() const { return codes.has_memory() && copy.data; }

  INLINE Row fetch(i64 row) {
    if (row < easy_rows) return {first_codes + row * (w.row_stride >> 1), pairs() + row * w.scale_row_stride};
    i64 first = first_pair(row);
    return {codes.fetch(row), first <= last_in_place ? pairs() + first : copy_pairs(first)};
  }

  // For groups of any size.
  void expand_slowly(i64 row, uint8_t* __restrict out) {
    const uint8_t* __restrict bytes = codes.fetch(row);
    for (i64 i = 0; i < layout.width / 2; i++) out[2 * i] = bytes[i] & 15, out[2 * i + 1] = bytes[i] >> 4;
    for (i64 group = 0, first = first_pair(row), size = w.spec.col_block; group < layout.groups; group++) {
      int16_t pair = pairs()[first + group * w.scale_col_stride];
      for (i64 k = group * size, stop = std::min(k + size, layout.width); k < stop; k++)
        out[k] = uint8_t(out[k] * (pair & 255) + (pair >> 8));
    }
  }

 private:
  const Weight& w;
  const Layout& layout;
  grouped::CodeReader<kU4> codes;
  Scratch<int16_t> copy;
  i64 last_in_place = -1;  // the vectors of a row that starts after this pair would end outside the weight's memory
  i64 easy_rows = 0;       // the first so many rows are read where they lie, with no further check
  const uint8_t* first_codes = nullptr;
  static constexpr i64 kMostHardRows = 32;

  INLINE const int16_t* pairs() const { return (const int16_t*)w.scale; }
  INLINE i64 first_pair(i64 row) const {
    return Blocks{w.outputs, w.spec.row_block, w.spec.row_offset}.index(row) * w.scale_row_stride;
  }

  __attribute__((noinline)) const int16_t* copy_pairs(i64 first) {
    i64 cells = padded_cells(layout), per_group = w.spec.col_block ? w.spec.col_block / kCell : cells, cell = 0;
    for (i64 group = 0; group < layout.groups; group++)
      for (i64 stop = std::min(cell + per_group, cells); cell < stop; cell++)
        copy.data[cell] = pairs()[first + group * w.scale_col_stride];
    std::fill(copy.data + cell, copy.data + cells, 0);
    return copy.data;
  }
};

// Calls multiply(call, begin, end) for each tile of these rows, with a call whose weight is int8.
template <typename Multiply>
Status in_tiles(const LinearCall& call, i64 begin, i64 end, i64 tile_rows, Multiply multiply) {
  const Weight& w = call.weight;
  Layout layout(w);
  Reader reader(w, layout);
  i64 stride = layout.width | 64;  // an odd number of cache lines, to spread over cache sets
  Scratch<uint8_t> tile(tile_rows * stride);
  if (!tile.data || !reader.has_memory()) return kOutOfMemory;
  LinearCall expanded = as_int8(call);
  expanded.weight.row_stride = stride;
  for (i64 first = begin; first < end; first += tile_rows) {
    i64 stop = std::min(first + tile_rows, end);
    for (i64 index = first; index < stop; index++) {
      uint8_t* out = tile.data + (index - first) * stride;
      if (!has_whole_cells(w)) {
        reader.expand_slowly(index, out);
        continue;
      }
      Row row = reader.fetch(index);
      for (i64 k = 0, width = layout.width; k < width; k += kPerVector)
        simd::expand_nested(row.codes + k / 2, row.pairs + k / kCell, out + k);
    }
    // The tile stands where these rows would be in a whole weight.
    expanded.weight.codes = (const void*)(uintptr_t(tile.data) + layout.left - first * stride);
    expanded.weight.readable_codes = stop * stride - layout.left;
    expanded.weight.upcoming = (const void*)row_address(w, stop);
    if (Status status = multiply(expanded, first, stop)) return status;
  }
  return kOk;
}

INLINE bool multiplies_directly(const LinearCall& call) {
  const Weight& w = call.weight;
  return call.tokens <= kFewTokens && has_whole_cells(w) && w.spec.col_offset + w.inputs <= kWidestDirect;
}

// A token's code is 256 * high + low, with a signed high byte and an unsigned low one.
struct Token {
  uint8_t* bytes;  // for each vector of codes: the high bytes of its even inputs, of its odd ones, then the low bytes
  int16_t* sums;   // of each cell's high bytes, and then of each cell's low bytes
  float scale;
};

// `codes` are as wide as the layout.
inline void arrange(const float* __restrict codes, const Layout& layout, const Token& token) {
  i64 cells = padded_cells(layout);
  int16_t* __restrict sums = token.sums;
  std::fill_n(sums, 2 * cells, 0);
  for (i64 k = 0, width = layout.width; k < width; k += kPerVector) {
    uint8_t* __restrict bytes = token.bytes + 2 * k;
    for (i64 i = 0; i < kVectorBytes; i++) {
      int32_t even = int32_t(codes[k + 2 * i]), odd = int32_t(codes[k + 2 * i + 1]);
      bytes[i] = uint8_t(even >> 8), bytes[kVectorBytes + i] = uint8_t(odd >> 8);
      bytes[2 * kVectorBytes + i] = uint8_t(even), bytes[3 * kVectorBytes + i] = uint8_t(odd);
    }
  }
  for (i64 cell = 0; cell < layout.width / kCell; cell++) {
    int32_t high = 0, low = 0;
#pragma GCC unroll 1  // so that it is vectorized instead
    for (i64 i = 0; i < kCell; i++) {
      int32_t code = int32_t(codes[cell * kCell + i]);
      high += code >> 8, low += code & 255;
    }
    sums[cell] = int16_t(high), sums[cells + cell] = int16_t(low);
  }
}

// The dot products of four rows with a token.
INLINE void dot(const Row* rows, const Token& token, i64 width, i64 cells, i64* out) {
  simd::Ints high[4], low[4];
  UNROLL for (int r = 0; r < 4; r++) high[r] = low[r] = simd::zero_ints();
  for (i64 cell = 0; cell < cells; cell += kStep) {
    simd::Shorts high_sums = simd::load(token.sums + cell), low_sums = simd::load(token.sums + cells + cell);
    UNROLL for (int r = 0; r < 4; r++) {
      __builtin_prefetch(rows[r].pairs + cell + kAhead / 8);
      simd::Shorts bases = simd::codes_at<kI8>(simd::load_codes((const uint8_t*)(rows[r].pairs + cell)), 1);
      high[r] = simd::mul_add(bases, high_sums, high[r]), low[r] = simd::mul_add(bases, low_sums, low[r]);
    }
  }
  for (i64 cell = 0; cell < width / kCell; cell += kPerVector / kCell)
    UNROLL for (int r = 0; r < 4; r++) {
      const uint8_t *codes = rows[r].codes + cell * (kCell / 2), *bytes = token.bytes + cell * (2 * kCell);
      // Keeping the token in 4 of only 16 registers would push the sums out to memory.
      if (simd::kRegisters == 16) asm volatile("" : "+r"(bytes));
      __builtin_prefetch(codes + kAhead);
      simd::add_nested(codes, rows[r].pairs + cell, bytes, high[r], low[r]);
    }
  i64 highs[4];
  simd::totals(high, highs), simd::totals(low, out);
  UNROLL for (int r = 0; r < 4; r++) out[r] += 256 * highs[r];
}

inline Status few_tokens(const LinearCall& call, const Layout& layout, const Token* tokens, i64 begin, i64 end) {
  const Weight& w = call.weight;
  Reader readers[4] = {{w, layout}, {w, layout}, {w, layout}, {w, layout}};
  if (!std::all_of(readers, readers + 4, [](auto& reader) { return reader.has_memory(); })) return kOutOfMemory;
  LinearCall finishing = as_int8(call);
  // A small layer's streams are short, so their beginnings are fetched together and not one line after another.
  for (i64 at = 0; at < kAhead; at += 64)
    for (i64 first = begin; first < end; first += ceil_div(end - begin, 4)) {
      __builtin_prefetch((const void*)(row_address(w, first) + at));
      if (at < kAhead / 4) __builtin_prefetch((const char*)w.scale + 2 * first * w.scale_row_stride + at);
    }
  Row rows[4] = {};
  in_four_streams<i64>(
      begin, end, call.tokens,
      [&](const i64* indices, i64 token, i64* out) {
        if (!token) UNROLL for (int r = 0; r < 4; r++) rows[r] = readers[r].fetch(indices[r]);
        dot(rows, tokens[token], layout.width, padded_cells(layout), out);
      },
      [&](i64 token, i64 row, i64 count, i64* sums) { emit(finishing, token, row, count, sums, tokens[token].scale); });
  return kOk;
}

}  // namespace nested
