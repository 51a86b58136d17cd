// Float conversions, block arithmetic and scratch memory for the kernels.
#pragma once
#include "simd.h"

INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE uint16_t to_bfloat(float value) {
  uint32_t bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// 2^(byte - 127). Byte 0 is a subnormal float.
INLINE float from_e8m0(uint32_t byte) { return float_of(std::max(byte << 23, 1u << 22)); }

// The bits of the largest magnitude. Magnitudes order as their bits do, with NaN on top.
inline int32_t peak_bits(const float* x, i64 count) {
  int32_t peak = 0;
  for (i64 i = 0; i < count; i++) peak = std::max(peak, int32_t(bits_of(x[i]) & 0x7fffffff));
  return peak;
}

inline void read_floats(const void* data, Dtype dtype, i64 start, i64 count, float* __restrict out) {
  const uint16_t* halves = (const uint16_t*)data + start;
  if (dtype == kF32) std::copy_n((const float*)data + start, count, out);
  if (dtype == kBF16)
    for (i64 i = 0; i < count; i++) out[i] = float_of(uint32_t(halves[i]) << 16);
  if (dtype == kF16)
    for (i64 i = 0; i < count; i++) out[i] = simd::from_half(halves[i]);
}

inline void write_floats(const float* __restrict values, i64 count, void* data, Dtype dtype, i64 start) {
  uint16_t* halves = (uint16_t*)data + start;
  if (dtype == kF32) std::copy_n(values, count, (float*)data + start);
  if (dtype == kBF16)
    for (i64 i = 0; i < count; i++) halves[i] = to_bfloat(values[i]);
  if (dtype == kF16)
    for (i64 i = 0; i < count; i++) halves[i] = simd::to_half(values[i]);
}

// As `read_floats`, for elements that are `stride` apart.
inline void gather_floats(const void* data, Dtype dtype, i64 start, i64 stride, i64 count, float* __restrict out) {
  if (stride == 1) return read_floats(data, dtype, start, count, out);
  const uint16_t* halves = (const uint16_t*)data + start;
  if (dtype == kF32)
    for (i64 i = 0; i < count; i++) out[i] = ((const float*)data)[start + i * stride];
  if (dtype == kBF16)
    for (i64 i = 0; i < count; i++) out[i] = float_of(uint32_t(halves[i * stride]) << 16);
  if (dtype == kF16)
    for (i64 i = 0; i < count; i++) out[i] = simd::from_half(halves[i * stride]);
}

// Leaves the values that a tensor of this dtype would hold.
inline void round_floats(float* values, i64 count, Dtype dtype) {
  if (dtype == kBF16)
    for (i64 i = 0; i < count; i++) values[i] = float_of(uint32_t(to_bfloat(values[i])) << 16);
  if (dtype == kF16)
    for (i64 i = 0; i < count; i++) values[i] = simd::from_half(simd::to_half(values[i]));
}

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// A dim of `size` elements that starts `offset` into its first block. Block size 0 spans the dim.
struct Blocks {
  i64 size, block, offset;
  INLINE i64 count() const { return !block ? 1 : size ? ceil_div(offset + size, block) : 0; }
  INLINE i64 index(i64 element) const { return block == 1 ? element : block ? (element + offset) / block : 0; }
  INLINE i64 start(i64 index) const { return std::max<i64>(index * block - offset, 0); }
  INLINE i64 stop(i64 index) const { return block ? std::min(size, (index + 1) * block - offset) : size; }
};

#ifdef __SANITIZE_ADDRESS__
constexpr i64 kOnStack = 1;  // so that the sanitizer sees where each ends
#else
constexpr i64 kOnStack = 11 << 10;  // bytes. One token's fit, for which `malloc` would take 4% of a decode step.
#endif

// Memory aligned to a cache line; `data` is null if there is none.
template <typename T>
struct Scratch {
  T* data;
  explicit Scratch(i64 count)
      : data((T*)(count * i64(sizeof(T)) < kOnStack ? small : aligned_alloc(64, round_up(count * sizeof(T) + 1, 64)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if ((void*)data != small) free(data);
  }

 private:
  alignas(64) unsigned char small[kOnStack];
};

// Calls work(begin, end) once a thread, on equal shares of [0, count) that start at multiples of `unit`.
// Below a few microseconds of `cost` (about one unit a byte), waking threads takes longer than the work.
template <typename Work>
Status in_parallel(i64 count, i64 unit, i64 threads, i64 cost, Work work) {
  i64 units = ceil_div(count, unit), shares = std::min({threads, units, cost / 32768});
  if (shares <= 1) return work(0, count);
  int worst = kOk;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(max : worst)
  for (i64 share = 0; share < shares; share++) {
    i64 begin = units * share / shares * unit, end = std::min(count, units * (share + 1) / shares * unit);
    worst = std::max<int>(worst, work(begin, end));
  }
  return Status(worst);
}
