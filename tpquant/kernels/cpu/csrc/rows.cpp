// Sums, norms, softmax and elementwise functions. A result depends on its own row or element alone.
#include "functions.h"

namespace {

INLINE void read_row(const Rows& rows, i64 row, i64 width, float* out) {
  read_floats(rows.data, rows.dtype, row * rows.stride, width, out);
}

// Calls change(values, spare) with each row as floats and room for another, and stores the first `outputs` values.
template <typename Change>
Status for_each_row(const RowsCall& c, i64 outputs, i64 cost, Change change) {
  return in_parallel(c.rows, 1, c.threads, c.rows * c.width * cost, [&](i64 begin, i64 end) {
    i64 room = round_up(std::max(c.width, outputs), 16);
    Scratch<float> scratch(2 * room);
    if (!scratch.data) return kOutOfMemory;
    for (i64 row = begin; row < end; row++) {
      read_row(c.x, row, c.width, scratch.data);
      change(scratch.data, scratch.data + room);
      write_floats(scratch.data, outputs, c.out.data, c.out.dtype, row * c.out.stride);
    }
    return kOk;
  });
}

INLINE float sum_over(const float* x, i64 count, i64 divisor) { return order_free_sum(x, count) / divisor; }
INLINE float reciprocal_root(float x) { return 1.f / __builtin_sqrtf(x); }

void apply(Function function, float cap, float* x, i64 count) {
  auto each = [=](auto change) {
    for (i64 i = 0; i < count; i++) x[i] = change(x[i]);
  };
  switch (function) {
    case kSilu:
      return each([](float x) { return x * sigmoid(x); });
    case kGeluTanh:
      return each([](float x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * (x * x))); });
    case kGelu:
      return each([](float x) { return precise::gelu(x); });
    case kSoftCap:
      return each([=](float x) { return soft_cap(x, cap); });
    case kCos:  // in double, so that C libraries agree once the result is rounded
      return each([](double x) { return cos(x); });
    case kSin:
      return each([](double x) { return sin(x); });
    case kExp:
      return each([](float x) { return precise::exp(x); });
    case kLog:
      return each([](float x) { return precise::log(x); });
    case kSigmoid:
      return each([](float x) { return precise::sigmoid(x); });
    case kTanh:
      return each([](float x) { return precise::tanh(x); });
    case kSoftplus:
      return each([](float x) { return precise::softplus(x); });
    case kSqrt:
      return each([](float x) { return __builtin_sqrtf(x); });
    case kRsqrt:
      return each([](float x) { return reciprocal_root(x); });
  }
}

}  // namespace

int tpq_row_sum(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, 1, 2, [&](float* x, float*) { x[0] = sum_over(x, c.width, c.divisor); });
}

int tpq_normalize(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, c.width, 4, [&](float* __restrict x, float* __restrict spare) {
    i64 width = c.width;
    if (c.centers) {
      float mean = sum_over(x, width, width);
      for (i64 i = 0; i < width; i++) x[i] -= mean;
    }
    for (i64 i = 0; i < width; i++) spare[i] = x[i] * x[i];
    float scale = reciprocal_root(sum_over(spare, width, width) + c.parameter);
    for (i64 i = 0; i < width; i++) x[i] *= scale;
    if (c.rounds_early) round_floats(x, width, c.x.dtype);
    if (c.factor.data) {
      float offset = c.adds_one ? 1.f : -0.f;  // adding -0 changes nothing, not even the sign of a zero
      read_row(c.factor, 0, width, spare);
      for (i64 i = 0; i < width; i++) x[i] *= spare[i] + offset;
    }
    if (c.bias.data) {
      read_row(c.bias, 0, width, spare);
      for (i64 i = 0; i < width; i++) x[i] += spare[i];
    }
  });
}

// Threads share out parts of rows, so one long row is as quick as many.
int tpq_elementwise(const RowsCall* call) {
  constexpr i64 kPart = 1024;
  const RowsCall& c = *call;
  i64 parts = ceil_div(c.width, kPart);
  return in_parallel(c.rows * parts, 1, c.threads, c.rows * c.width * 8, [&](i64 begin, i64 end) {
    alignas(64) float x[kPart], factor[kPart];
    for (i64 part = begin; part < end; part++) {
      i64 row = part / parts, start = part % parts * kPart, count = std::min(kPart, c.width - start);
      read_floats(c.x.data, c.x.dtype, row * c.x.stride + start, count, x);
      apply(c.function, c.parameter, x, count);
      if (c.factor.data) {
        round_floats(x, count, c.x.dtype);
        read_floats(c.factor.data, c.factor.dtype, row * c.factor.stride + start, count, factor);
        for (i64 i = 0; i < count; i++) x[i] *= factor[i];
      }
      write_floats(x, count, c.out.data, c.out.dtype, row * c.out.stride + start);
    }
    return kOk;
  });
}

int tpq_softmax(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, c.width, 8, [&](float* __restrict x, float* __restrict shares) {
    i64 width = c.width;
    float temperature = c.parameter, peak = largest(x, width);
    for (i64 i = 0; i < width; i++) x[i] = (x[i] - peak) / temperature;
    for (i64 i = 0; i < width; i++) shares[i] = exp_negative(x[i]);
    double total = order_free_sum(shares, width);
    if (c.takes_log) {
      float log_sum = log(total);
      for (i64 i = 0; i < width; i++) x[i] -= log_sum;
    } else {
      float sum = total;
      for (i64 i = 0; i < width; i++) x[i] = shares[i] / sum;
    }
  });
}

END_OF_KERNELS
