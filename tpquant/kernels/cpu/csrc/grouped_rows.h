// Rows whose groups are too short for a loop each: 4-bit codes, and int8 codes under exact sums.
//
// A vector of codes is read at once, and each lane gets its own group's scale. So a row is taken as if it began where
// its first group does, and ended with a whole vector. The tokens have zeros in those places.
#pragma once
#include <type_traits>

#include "weights.h"

namespace grouped {

using simd::kLanes;

constexpr i64 kFinestCell = 16;  // the codes of two lanes
template <Dtype Code>
constexpr int kPerByte = Code == kI8 ? 1 : 2;
template <Dtype Code>
constexpr int kPerLane = 4 * kPerByte<Code>;
template <Dtype Code>
constexpr i64 kPerVector = kLanes * kPerLane<Code>;

// A cell is the largest power of two that divides a group. Each cell has a scale.
template <Dtype Code>
struct Layout {
  i64 left, width;  // the codes that are imagined before a row, and its length with all padding
  int cell_bits;
  i64 cells, cells_per_group;
  int32_t lane_cells[kLanes];  // within one vector

  explicit Layout(const Weight& w) {
    i64 group = w.spec.col_block;
    left = w.spec.col_offset;
    width = round_up(left + w.inputs, kPerVector<Code>);
    cell_bits = group ? __builtin_ctzll(group) : 62;
    cells_per_group = group ? group >> cell_bits : 1;
    cells = cells_per_group * Blocks{w.inputs, group, left}.count();
    for (i64 lane = 0; lane < kLanes; lane++) lane_cells[lane] = int32_t(lane * kPerLane<Code> >> cell_bits);
  }
};

// A finite float with fewer bits. No step makes a subnormal float32, with which processors are slow.
template <int ExponentBits, int MantissaBits>
INLINE float from_small_float(uint32_t bits) {
  constexpr int kSign = ExponentBits + MantissaBits, kBias = (1 << (ExponentBits - 1)) - 1;
  int32_t size = bits & ((1 << kSign) - 1);
  float normal = float_of((size << (23 - MantissaBits)) + ((127 - kBias) << 23));
  float subnormal = float(size) * float_of((128 - kBias - MantissaBits) << 23);
  return float_of(bits_of(size >> MantissaBits ? normal : subnormal) | bits >> kSign << 31);
}

template <typename Stored, typename Out, typename Convert>
INLINE void read_run(const void* data, i64 start, i64 stride, i64 count, Out* __restrict out, Convert convert) {
  const Stored* __restrict from = (const Stored*)data + start;
  if (stride == 1)  // this loop takes whole vectors
    for (i64 i = 0; i < count; i++) out[i] = convert(from[i], i);
  else
    for (i64 i = 0; i < count; i++) out[i] = convert(from[i * stride], i);
}

// out[i] = finish(the i-th scale as a float)
template <typename Out, typename Finish>
INLINE void read_scales(const void* data, Dtype dtype, i64 start, i64 stride, i64 count, Out* out, Finish finish) {
  auto read = [&](auto stored, auto widen) __attribute__((always_inline)) {
    using Stored = decltype(stored);
    read_run<Stored>(data, start, stride, count, out, [&](Stored bits, i64) { return finish(widen(bits)); });
  };
  if (dtype == kF32) read(float(), [](float value) { return value; });
  if (dtype == kBF16) read(uint16_t(), [](uint32_t bits) { return float_of(bits << 16); });
  if (dtype == kF16) read(uint16_t(), [](uint32_t bits) { return from_small_float<5, 10>(bits); });
  if (dtype == kE4M3) read(uint8_t(), [](uint32_t bits) { return from_small_float<4, 3>(bits); });
  if (dtype == kE8M0) read(uint8_t(), [](uint32_t bits) { return from_e8m0(bits); });
}

// With floats, a weight is `value of its code * scale + shift`. With integers it is `(code - zero point) * scale`,
// where the scale counts units and the shift is the pair of int16 (zero point, kZeroSplit * zero point).
template <typename Number>
struct Row {
  const uint8_t* codes;
  const Number *scales, *shifts;
};
constexpr int32_t kZeroSplit = 16;

// Hands out rows. It converts the scales of several at a time, so it is fastest when they are asked for in order.
template <Dtype Code, typename Number>
class Reader {
 public:
  Reader(const Weight& w, const Layout<Code>& layout)
      : w(w),
        layout(layout),
        run(std::max<i64>(1, kRunCells / std::max<i64>(1, layout.cells))),
        capacity(run * layout.cells + 2 * kLanes),
        numbers(2 * capacity),
        copy(layout.width) {
    if (numbers.data) std::fill_n(numbers.data, 2 * capacity, Number());
  }

  bool has_memory() const { return numbers.data && copy.data; }

  // The row is good until the next call.
  INLINE Row<Number> fetch(i64 row) {
    if (row < first || row >= stop) convert_from(row);
    const Number* scales = numbers.data + (row - first) * layout.cells;
    if (row + run < w.outputs) prefetch_scales(row + run);
    return {codes_of(row), scales, scales + capacity};
  }

 private:
  static constexpr i64 kRunCells = 512;
  const Weight& w;
  const Layout<Code>& layout;
  i64 run, capacity, first = 0, stop = 0;
  Scratch<Number> numbers;
  Scratch<uint8_t> copy;

  INLINE const uint8_t* codes_of(i64 row) {
    i64 start = w.first_code + row * w.row_stride - layout.left;
    bool is_readable = start >= 0 && start % kPerByte<Code> == 0 && start + layout.width <= w.readable_codes;
    return is_readable ? (const uint8_t*)w.codes + start / kPerByte<Code> : copied(start);
  }

  // For a row that starts within a byte, or whose padding lies outside the weight's memory.
  __attribute__((noinline)) const uint8_t* copied(i64 start) {
    const uint8_t* codes = (const uint8_t*)w.codes;
    i64 left = layout.left, right = left + w.inputs;
    memset(copy.data, 0, layout.width / kPerByte<Code>);
    if (Code == kI8) return memcpy(copy.data + left, codes + (start + left), w.inputs), copy.data;
    auto code = [&](i64 k) { return codes[(start + k) >> 1] >> ((start + k) & 1) * 4 & 15; };
    if (left % 2 && left < right) copy.data[left / 2] = code(left) << 4;
    if (right % 2 && left < right) copy.data[right / 2] = code(right - 1);
    i64 whole = (left + 1) / 2, count = right / 2 - whole;
    const uint8_t* __restrict from = codes + ((start + 2 * whole) >> 1);
    uint8_t* __restrict to = copy.data + whole;
    if (start & 1)
      for (i64 i = 0; i < count; i++) to[i] = from[i] >> 4 | from[i + 1] << 4;
    else
      for (i64 i = 0; i < count; i++) to[i] = from[i];
    return copy.data;
  }

  INLINE void prefetch_scales(i64 row) const {
    i64 size = w.scale_dtype == kF32 ? 4 : w.scale_dtype == kBF16 || w.scale_dtype == kF16 ? 2 : 1;
    uintptr_t scales = uintptr_t(w.scale) + row * w.scale_row_stride * size;
    for (i64 at = 0; at < layout.cells * size; at += 64) __builtin_prefetch((const void*)(scales + at));
    for (i64 at = 0; w.spec.extra == kZeroPoint && at < layout.cells; at += 64)
      __builtin_prefetch((const void*)(uintptr_t(w.extra) + row * w.extra_row_stride + at));
  }

  __attribute__((noinline)) void convert_from(i64 row) {
    first = row, stop = std::min(row + run, w.outputs);
    i64 groups = layout.cells / layout.cells_per_group;
    bool scales_adjoin = w.spec.row_block == 1 && w.scale_row_stride == groups * w.scale_col_stride;
    bool extras_adjoin = w.extra_row_stride == groups * w.extra_col_stride;
    i64 together = scales_adjoin && extras_adjoin ? stop - first : 1;
    for (; row < stop; row += together) {
      Number *scales = numbers.data + (row - first) * layout.cells, *shifts = scales + capacity;
      convert(Blocks{w.outputs, w.spec.row_block, w.spec.row_offset}.index(row), together * groups, scales, shifts);
      for (i64 cell = layout.cells_per_group > 1 ? together * layout.cells : 0; cell--;)
        scales[cell] = scales[cell / layout.cells_per_group], shifts[cell] = shifts[cell / layout.cells_per_group];
    }
  }

  INLINE void convert(i64 row, i64 count, int32_t* scales, int32_t* shifts) const {
    constexpr int32_t kPair = 1 + (kZeroSplit << 16);
    float per_unit = 1 / w.spec.unit;
    read_scales(w.scale, w.scale_dtype, row * w.scale_row_stride, w.scale_col_stride, count, scales, [=](float scale) {
      return int32_t(std::min(std::max(-0x1p31f, std::rint(scale * per_unit)), 0x1.fffffep30f));
    });
    if (w.spec.extra == kZeroPoint)
      read_run<uint8_t>(w.extra, row * w.extra_row_stride, w.extra_col_stride, count, shifts,
                        [](int32_t zero, i64) { return zero | zero * kZeroSplit << 16; });
    else
      std::fill_n(shifts, count, Code == kI8 ? 0 : 8 * kPair);
  }

  INLINE void convert(i64 row, i64 count, float* __restrict scales, float* __restrict shifts) const {
    i64 start = row * w.extra_row_stride, stride = w.extra_col_stride;
    auto outer = [&](float value) { return w.spec.extra == kFactor ? value : 1 / std::max(value, 0x1p-126f); };
    bool has_outer = w.spec.extra == kFactor || w.spec.extra == kDivisor;
    float common = has_outer && !stride && count ? outer(((const float*)w.extra)[start]) : 1;
    read_scales(w.scale, w.scale_dtype, row * w.scale_row_stride, w.scale_col_stride, count, scales,
                [=](float scale) { return scale * common; });
    for (i64 i = 0; has_outer && stride && i < count; i++)
      scales[i] *= outer(((const float*)w.extra)[start + i * stride]);
    if (w.spec.extra == kZeroPoint)
      read_run<uint8_t>(w.extra, start, stride, count, shifts,
                        [=](int32_t zero, i64 i) { return float(8 - zero) * scales[i]; });
    if (w.spec.extra == kOffset)
      read_scales(w.extra, w.scale_dtype, start, stride, count, shifts, [](float offset) { return offset; });
  }
};

// One for each of four rows that are multiplied at once.
template <Dtype Code, typename Number>
struct Readers {
  Reader<Code, Number> of[4];
  Readers(const Weight& w, const Layout<Code>& layout) : of{{w, layout}, {w, layout}, {w, layout}, {w, layout}} {}
  bool have_memory() const {
    return std::all_of(of, of + 4, [](auto& reader) { return reader.has_memory(); });
  }
};

template <Dtype Code, typename Number>
INLINE void prefetch_codes(const Row<Number>* rows, i64 k) {
  UNROLL for (int r = 0; r < 4; r++) __builtin_prefetch(rows[r].codes + k / kPerByte<Code> + 1024);
}

}  // namespace grouped
