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
  i64 groups, cells;
  int32_t lane_cells[kLanes];  // within one vector

  explicit Layout(const Weight& w) {
    i64 group = w.spec.col_block;
    left = w.spec.col_offset;
    width = round_up(left + w.inputs, kPerVector<Code>);
    cell_bits = group ? __builtin_ctzll(group) : 62;
    groups = Blocks{w.inputs, group, left}.count();
    cells = groups * (group ? group >> cell_bits : 1);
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

// out[i] = convert(the i-th stored value, i). Left to itself the compiler converts slowly, and ends with single values.
template <typename Stored, typename Out, typename Convert>
INLINE void read_run(const void* data, i64 start, i64 stride, i64 count, Out* __restrict out, Convert convert) {
  const Stored* from = (const Stored*)data + start;
  if (stride != 1 || count < kLanes) {
    for (i64 i = 0; i < count; i++) out[i] = convert(from[i * stride], i);
    return;
  }
  for (i64 next = 0; next < count; next += kLanes) {
    i64 at = std::min(next, count - kLanes);  // the last vector overlaps the one before
    int32_t bits[kLanes];
    if constexpr (sizeof(Stored) == 4)
      memcpy(bits, from + at, sizeof bits);
    else
      simd::store(bits, simd::to_lanes(from + at));
#pragma GCC unroll 1  // so that it is vectorized instead
    for (int i = 0; i < kLanes; i++) out[at + i] = convert(bits[i], at + i);
  }
}

// out[i] = finish(the i-th scale as a float)
template <typename Out, typename Finish>
INLINE void read_scales(const void* data, Dtype dtype, i64 start, i64 stride, i64 count, Out* out, Finish finish) {
  auto read = [&](auto stored, auto to_float) __attribute__((always_inline)) {
    read_run<decltype(stored)>(data, start, stride, count, out,
                               [=](uint32_t bits, i64) { return finish(to_float(bits)); });
  };
  if (dtype == kF32) read(uint32_t(), [](uint32_t bits) { return float_of(bits); });
  if (dtype == kBF16) read(uint16_t(), [](uint32_t bits) { return float_of(bits << 16); });
  if (dtype == kF16) read(uint16_t(), [](uint32_t bits) { return from_small_float<5, 10>(bits); });
  if (dtype == kE4M3) read(uint8_t(), [](uint32_t bits) { return from_small_float<4, 3>(bits); });
  if (dtype == kE8M0) read(uint8_t(), [](uint32_t bits) { return from_e8m0(bits); });
}

// For at least kStep values. With a scale for every 16 codes, `read_scales` would take a third of the time.
INLINE void decode_e4m3(const uint8_t* codes, i64 count, float* out) {
  for (i64 next = 0; next < count; next += kStep) {
    i64 at = std::min(next, count - kStep);
    simd::Floats low, high, gain = simd::splat(simd::kGain<kE4M3>);
    simd::decode<kE4M3>(codes + at, low, high);
    simd::store(out + at, simd::mul(low, gain));
    simd::store(out + at + kLanes, simd::mul(high, gain));
  }
}

// With floats, a weight is `value of its code * scale + shift`. With integers it is `(code - zero point) * scale`,
// where the scale counts units and the shift is the pair of int16 (zero point, kZeroSplit * zero point).
template <typename Number>
struct Row {
  const uint8_t* codes;
  const Number *scales, *shifts;
};
constexpr int32_t kZeroSplit = 16;

// Hands out the codes of rows, from where their first group begins. A row is good until the next call.
template <Dtype Code>
class CodeReader {
 public:
  CodeReader(const Weight& w, const Layout<Code>& layout) : w(w), layout(layout), copy(layout.width) {}

  bool has_memory() const { return copy.data; }

  // Null for a row that starts within a byte, or whose padding lies outside the weight's memory.
  INLINE const uint8_t* in_place(i64 row) const {
    i64 start = start_of(row);
    bool is_readable = start >= 0 && start % kPerByte<Code> == 0 && start + layout.width <= w.readable_codes;
    return is_readable ? (const uint8_t*)w.codes + start / kPerByte<Code> : nullptr;
  }

  __attribute__((noinline)) const uint8_t* fetch(i64 row) {
    if (const uint8_t* codes = in_place(row)) return codes;
    const uint8_t* codes = (const uint8_t*)w.codes;
    i64 start = start_of(row), left = layout.left, right = left + w.inputs;
    memset(copy.data, 0, layout.width / kPerByte<Code>);
    if (Code == kI8) return memcpy(copy.data + left, codes + (start + left), w.inputs), copy.data;
    auto code = [&](i64 k) { return codes[(start + k) >> 1] >> ((start + k) & 1) * 4 & 15; };
    if (left % 2 && left < right) copy.data[left / 2] = code(left) << 4;
    if (right % 2 && left < right) copy.data[right / 2] = code(right - 1);
    i64 whole = (left + 1) / 2, bytes = right / 2 - whole;
    const uint8_t* __restrict from = codes + ((start + 2 * whole) >> 1);
    uint8_t* __restrict to = copy.data + whole;
    if (start & 1)
      for (i64 i = 0; i < bytes; i++) to[i] = from[i] >> 4 | from[i + 1] << 4;
    else
      for (i64 i = 0; i < bytes; i++) to[i] = from[i];
    return copy.data;
  }

 private:
  const Weight& w;
  const Layout<Code>& layout;
  Scratch<uint8_t> copy;

  INLINE i64 start_of(i64 row) const { return w.first_code + row * w.row_stride - layout.left; }
};

// Hands out rows. It converts the scales of several at a time, so it is fastest when they are asked for in order.
template <Dtype Code, typename Number>
class Reader {
 public:
  Reader(const Weight& w, const Layout<Code>& layout)
      : w(w),
        layout(layout),
        cells(layout.cells),
        run(std::max<i64>(1, kRunCells / std::max<i64>(1, cells))),
        capacity(round_up(run * cells + 2 * kLanes, kLanes)),
        numbers(2 * capacity),
        codes(w, layout) {
    if (numbers.data) std::fill_n(numbers.data, 2 * capacity, Number());
  }

  bool has_memory() const { return numbers.data && codes.has_memory(); }

  // The row is good until the next call.
  INLINE Row<Number> fetch(i64 row) {
    if (uint64_t(row - first) >= uint64_t(count)) start_run(row);
    const Number* scales = numbers.data + (row - first) * cells;
    return {run_codes ? run_codes + (row - first) * row_bytes : codes.fetch(row), scales, scales + capacity};
  }

 private:
  static constexpr i64 kRunCells = 256;
  const Weight& w;
  const Layout<Code>& layout;
  i64 cells, run, capacity, first = 0, count = 0, row_bytes = w.row_stride / kPerByte<Code>;
  const uint8_t* run_codes = nullptr;  // null if some row of this run needs a copy
  Scratch<Number> numbers;
  CodeReader<Code> codes;

  __attribute__((noinline)) void start_run(i64 row) {
    first = row, count = std::min(run, w.outputs - row);
    bool is_in_place = w.row_stride % kPerByte<Code> == 0 && codes.in_place(first + count - 1);
    run_codes = is_in_place ? codes.in_place(first) : nullptr;
    i64 groups = layout.groups;
    bool scales_adjoin = w.spec.row_block == 1 && w.scale_row_stride == groups * w.scale_col_stride;
    bool extras_adjoin = has_outer_scale() || w.extra_row_stride == groups * w.extra_col_stride;
    i64 together = scales_adjoin && extras_adjoin ? count : 1;
    for (; row < first + count; row += together) {
      Number *scales = numbers.data + (row - first) * cells, *shifts = scales + capacity;
      convert(Blocks{w.outputs, w.spec.row_block, w.spec.row_offset}.index(row), together, scales, shifts);
      for (i64 cell = cells > groups ? together * cells : 0; cell--;)
        scales[cell] = scales[cell / (cells / groups)], shifts[cell] = shifts[cell / (cells / groups)];
    }
    if (together > 1 || run == 1) prefetch_scales(first + 2 * run, run * groups);
  }

  INLINE bool has_outer_scale() const { return w.spec.extra == kFactor || w.spec.extra == kDivisor; }

  INLINE void prefetch_scales(i64 row, i64 groups) const {
    i64 size = w.scale_dtype == kF32 ? 4 : w.scale_dtype == kBF16 || w.scale_dtype == kF16 ? 2 : 1;
    uintptr_t scales = uintptr_t(w.scale) + row * w.scale_row_stride * size;
    for (i64 at = 0; at < groups * size; at += 64) __builtin_prefetch((const void*)(scales + at));
    for (i64 at = 0; w.spec.extra == kZeroPoint && at < groups; at += 64)
      __builtin_prefetch((const void*)(uintptr_t(w.extra) + row * w.extra_row_stride + at));
  }

  INLINE void convert(i64 row, i64 rows, int32_t* scales, int32_t* shifts) const {
    constexpr int32_t kPair = 1 + (kZeroSplit << 16);
    i64 groups = rows * layout.groups;
    read_scales(w.scale, w.scale_dtype, row * w.scale_row_stride, w.scale_col_stride, groups, scales,
                [per_unit = 1 / w.spec.unit](float scale) { return int32_t(std::rint(scale * per_unit)); });
    if (w.spec.extra == kZeroPoint)
      read_run<uint8_t>(w.extra, row * w.extra_row_stride, w.extra_col_stride, groups, shifts,
                        [](int32_t zero, i64) { return zero * kPair; });
    else if constexpr (Code != kI8)
      std::fill_n(shifts, groups, 8 * kPair);
  }

  INLINE void convert(i64 row, i64 rows, float* __restrict scales, float* __restrict shifts) const {
    i64 start = row * w.extra_row_stride, stride = w.extra_col_stride, groups = rows * layout.groups;
    auto same = [](float value) { return value; };
    if (w.scale_dtype == kE4M3 && w.scale_col_stride == 1 && groups >= kStep)
      decode_e4m3((const uint8_t*)w.scale + row * w.scale_row_stride, groups, scales);
    else
      read_scales(w.scale, w.scale_dtype, row * w.scale_row_stride, w.scale_col_stride, groups, scales, same);
    if (w.spec.extra == kZeroPoint)
      read_run<uint8_t>(w.extra, start, stride, groups, shifts,
                        [=](int32_t zero, i64 i) { return float(8 - zero) * scales[i]; });
    if (w.spec.extra == kOffset) read_scales(w.extra, w.scale_dtype, start, stride, groups, shifts, same);
    for (i64 r = 0; has_outer_scale() && groups && r < rows; r++)
      apply_outer_scales((const float*)w.extra + start + r * w.extra_row_stride, scales + r * layout.groups);
  }

  INLINE void apply_outer_scales(const float* outer, float* __restrict scales) const {
    auto factor = [&](i64 i) { return w.spec.extra == kFactor ? outer[i] : 1 / std::max(outer[i], 0x1p-126f); };
    i64 groups = layout.groups, i = 0;
    if (!w.extra_col_stride && groups >= kLanes) {
      simd::Floats common = simd::splat(factor(0)), last = simd::load(scales + groups - kLanes);
      for (; i + kLanes < groups; i += kLanes) simd::store(scales + i, simd::mul(simd::load(scales + i), common));
      return simd::store(scales + groups - kLanes, simd::mul(last, common));
    }
    for (; i < groups; i++) scales[i] *= factor(i * w.extra_col_stride);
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
