// Runs recorded calls again, so that a model's whole step costs few trips from Python.
#include "support.h"

int tpq_replay(const ReplayCall* call) {
  for (i64 i = 0; i < call->count; i++)
    if (int status = call->steps[i].function(call->steps[i].call)) return status;
  return kOk;
}

namespace {

constexpr int kOuterDims = 4;
constexpr i64 kPart = 512;

INLINE i64 start_of(const Operand& x, const i64* row, i64 done) {
  i64 start = done * x.strides[kOuterDims];
  UNROLL for (int dim = 0; dim < kOuterDims; dim++) start += row[dim] * x.strides[dim];
  return start;
}

INLINE void read(const Operand& x, i64 start, i64 count, float* out) {
  if (i64 stride = x.strides[kOuterDims]) {
    gather_floats(x.data, x.dtype, start, stride, count, out);
    return round_floats(out, count, x.rounding);
  }
  float value = x.number;
  if (x.data) read_floats(x.data, x.dtype, start, 1, &value);
  round_floats(&value, 1, x.rounding);
  std::fill_n(out, count, value);
}

INLINE void write(const float* values, i64 count, const Operand& x, i64 start) {
  i64 stride = x.strides[kOuterDims];
  if (stride == 1) return write_floats(values, count, x.data, x.dtype, start);
  for (i64 i = 0; i < count; i++) write_floats(values + i, 1, x.data, x.dtype, start + i * stride);
}

// Computes `count` elements of a row, after the first `done`.
INLINE void compute(const ArithmeticCall& c, const i64* row, i64 done, i64 count) {
  alignas(64) float left[kPart], right[kPart];
  read(c.left, start_of(c.left, row, done), count, left);
  if (c.operation != kCopy && c.operation != kNegate) read(c.right, start_of(c.right, row, done), count, right);
  if (c.operation == kNegate)
    for (i64 i = 0; i < count; i++) left[i] = -left[i];
  if (c.operation == kAdd)
    for (i64 i = 0; i < count; i++) left[i] += right[i];
  if (c.operation == kSubtract)
    for (i64 i = 0; i < count; i++) left[i] -= right[i];
  if (c.operation == kMultiply)
    for (i64 i = 0; i < count; i++) left[i] *= right[i];
  if (c.operation == kDivide)
    for (i64 i = 0; i < count; i++) left[i] /= right[i];
  write(left, count, c.out, start_of(c.out, row, done));
}

}  // namespace

// Stands in for the torch ops between two kernels. Each rounds once, so the bits are torch's.
int tpq_arithmetic(const ArithmeticCall* call) {
  const ArithmeticCall& c = *call;
  i64 width = c.shape[kOuterDims], total = width;
  for (int dim = 0; dim < kOuterDims; dim++) total *= c.shape[dim];
  if (!total) return kOk;
  return in_parallel(total, 64, c.threads, total, [&](i64 begin, i64 end) {
    i64 row[kOuterDims], done = begin % width;
    for (i64 dim = kOuterDims - 1, rest = begin / width; dim >= 0; rest /= c.shape[dim--])
      row[dim] = rest % c.shape[dim];
    for (i64 at = begin, count; at < end; at += count) {
      compute(c, row, done, count = std::min({kPart, width - done, end - at}));
      if ((done += count) < width) continue;
      done = 0;
      for (int dim = kOuterDims - 1; dim >= 0 && ++row[dim] == c.shape[dim]; dim--) row[dim] = 0;
    }
    return kOk;
  });
}

END_OF_KERNELS
