// Norms, activations, softmax and routers. One thread computes a whole row, from that row alone.
#include "functions.h"

namespace {

INLINE void read_row(const Rows& rows, i64 row, i64 width, float* out) {
  read_floats(rows.data, rows.dtype, row * rows.stride, width, out);
}

// Calls change(row, values, spare) with each row as floats and room for two more, and stores what it returns.
template <typename Change>
Status for_each_row(const RowsCall& c, i64 cost, Change change) {
  return in_parallel(c.rows, 1, c.threads, c.rows * c.width * cost, [&](i64 begin, i64 end) {
    i64 room = round_up(std::max(c.width, c.outputs), 16);
    Scratch<float> scratch(3 * room);
    if (!scratch.data) return kOutOfMemory;
    for (i64 row = begin; row < end; row++) {
      read_row(c.x, row, c.width, scratch.data);
      const float* result = change(row, scratch.data, scratch.data + room);
      write_floats(result, c.outputs, c.out.data, c.out.dtype, row * c.out.stride);
    }
    return kOk;
  });
}

void apply(Function function, float cap, float* x, i64 count) {
  if (function == kSilu)
    for (i64 i = 0; i < count; i++) x[i] *= sigmoid(x[i]);
  if (function == kGeluTanh)
    for (i64 i = 0; i < count; i++) x[i] *= sigmoid(x[i] * (1.59576912f + 0.0713548163f * (x[i] * x[i])));
  if (function == kSoftCap)
    for (i64 i = 0; i < count; i++) x[i] = soft_cap(x[i], cap);
  // The rest are in double, so that C libraries agree once the result is rounded.
  for (i64 i = 0; function == kGelu && i < count; i++) x[i] = x[i] * erfc(-x[i] * M_SQRT1_2) / 2;
  for (i64 i = 0; function == kCos && i < count; i++) x[i] = cos(double(x[i]));
  for (i64 i = 0; function == kSin && i < count; i++) x[i] = sin(double(x[i]));
}

}  // namespace

int tpq_normalize(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, 4, [&](i64, float* __restrict x, float* __restrict spare) {
    i64 width = c.width;
    if (c.centers) {
      float mean = ordered_sum(width, [&](i64 i) { return x[i]; }) / width;
      for (i64 i = 0; i < width; i++) x[i] -= mean;
    }
    float gain = 1.f / __builtin_sqrtf(ordered_sum(width, [&](i64 i) { return x[i] * x[i]; }) / width + c.parameter);
    for (i64 i = 0; i < width; i++) x[i] *= gain;
    if (c.factor.data) {
      float offset = c.adds_one;
      read_row(c.factor, 0, width, spare);
      for (i64 i = 0; i < width; i++) x[i] *= spare[i] + offset;
    }
    if (c.bias.data) {
      read_row(c.bias, 0, width, spare);
      for (i64 i = 0; i < width; i++) x[i] += spare[i];
    }
    return x;
  });
}

int tpq_elementwise(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, 8, [&](i64 row, float* __restrict x, float* __restrict spare) {
    apply(c.function, c.parameter, x, c.width);
    if (c.factor.data) {
      read_row(c.factor, row, c.width, spare);
      for (i64 i = 0, width = c.width; i < width; i++) x[i] *= spare[i];
    }
    return x;
  });
}

int tpq_softmax(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, 8, [&](i64, float* __restrict x, float* __restrict shares) {
    i64 width = c.width;
    float temperature = c.parameter, peak = largest(x, width);
    for (i64 i = 0; i < width; i++) x[i] = (x[i] - peak) / temperature;
    for (i64 i = 0; i < width; i++) shares[i] = exp_negative(x[i]);
    double total = 0;  // a vocabulary is too long to sum in float32 alone
    for (i64 done = 0; done < width; done += 1024)
      total += ordered_sum(std::min<i64>(1024, width - done), [&](i64 i) { return shares[done + i]; });
    float sum = total, log_sum = log(total);
    if (c.takes_log)
      for (i64 i = 0; i < width; i++) x[i] -= log_sum;
    else
      for (i64 i = 0; i < width; i++) x[i] = shares[i] / sum;
    return x;
  });
}

int tpq_ordered_matmul(const RowsCall* call) {
  const RowsCall& c = *call;
  return for_each_row(c, c.outputs, [&](i64, float* __restrict x, float* __restrict weights) {
    float* outputs = weights + c.width;
    for (i64 output = 0; output < c.outputs; output++) {
      read_row(c.factor, output, c.width, weights);
      outputs[output] = ordered_sum(c.width, [&](i64 i) { return x[i] * weights[i]; });
    }
    return outputs;
  });
}

END_OF_KERNELS
