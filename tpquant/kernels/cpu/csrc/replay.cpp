// Runs recorded calls again, so that a model's whole step costs few trips from Python.
#include "support.h"

int tpq_replay(const ReplayCall* call) {
  for (i64 i = 0; i < call->count; i++)
    if (int status = call->steps[i].function(call->steps[i].call)) return status;
  return kOk;
}

// Stands in for the torch ops between two kernels. Each rounds once, so the bits are torch's.
int tpq_arithmetic(const ArithmeticCall* call) {
  constexpr i64 kPart = 256;
  const ArithmeticCall& c = *call;
  float left[kPart], right[kPart];
  for (i64 a = 0; a < c.shape[0]; a++)
    for (i64 b = 0; b < c.shape[1]; b++)
      for (i64 row = 0; row < c.shape[2]; row++)
        for (i64 done = 0; done < c.shape[3]; done += kPart) {
          i64 count = std::min(kPart, c.shape[3] - done);
          auto at = [&](const Strided& x) { return a * x.strides[0] + b * x.strides[1] + row * x.strides[2] + done; };
          read_floats(c.left.data, c.left.dtype, at(c.left), count, left);
          if (c.right.data) read_floats(c.right.data, c.right.dtype, at(c.right), count, right);
          if (c.operation == kNegate)
            for (i64 i = 0; i < count; i++) left[i] = -left[i];
          if (c.operation == kAdd)
            for (i64 i = 0; i < count; i++) left[i] += right[i];
          if (c.operation == kMultiply)
            for (i64 i = 0; i < count; i++) left[i] *= right[i];
          write_floats(left, count, c.out.data, c.out.dtype, at(c.out));
        }
  return kOk;
}

END_OF_KERNELS
