// Quantizing a weight to integer codes. These give the bits of `block_absmax` and `encode` in formats/casts.py.
#include "rounding.h"

namespace {

// Calls visit(row, values) with each row as floats.
template <typename Visit>
Status for_each_row(const RoundingCall& call, Visit visit) {
  const Weight& w = call.weight;
  return in_parallel(w.outputs, 1, call.threads, w.outputs * w.inputs * 2, [&](i64 begin, i64 end) {
    Scratch<float> values(w.inputs);
    if (!values.data) return kOutOfMemory;
    for (i64 row = begin; row < end; row++) {
      read_floats(call.x.data, call.x.dtype, row * call.x.stride, w.inputs, values.data);
      visit(row, values.data);
    }
    return kOk;
  });
}

// Replaces each value of one block with its code.
INLINE void encode_block(const Weight& w, i64 row, i64 block, float* __restrict x, i64 count) {
  i64 at = row * w.scale_row_stride + block * w.scale_col_stride;
  i64 extra_at = row * w.extra_row_stride + block * w.extra_col_stride;
  if (w.spec.extra == kRowScale) {
    int16_t pair = ((const int16_t*)w.scale)[at];
    float scale = ((const float*)w.extra)[extra_at];
    for (i64 i = 0; i < count; i++) x[i] = nested_code(x[i], scale, pair);
    return;
  }
  float scale = 0, zero = w.dtype == kI8 ? 0 : w.spec.extra == kZeroPoint ? ((const uint8_t*)w.extra)[extra_at] : 8;
  float lowest = w.dtype == kI8 ? -127 : -zero, highest = w.dtype == kI8 ? 127 : 15 - zero;
  read_floats(w.scale, w.scale_dtype, at, 1, &scale);
  for (i64 i = 0; i < count; i++) x[i] = rounded(clamped(nan_to_zero(x[i] / scale), lowest, highest)) + zero;
}

}  // namespace

int tpq_absmax(const RoundingCall* call) {
  Blocks blocks = {call->weight.inputs, call->weight.spec.col_block, call->weight.spec.col_offset};
  return for_each_row(*call, [&, count = blocks.count()](i64 row, float* x) {
    for (i64 block = 0; block < count; block++) {
      i64 start = blocks.start(block);
      ((float*)call->out)[row * count + block] = float_of(peak_bits(x + start, blocks.stop(block) - start));
    }
  });
}

int tpq_encode(const RoundingCall* call) {
  const Weight& w = call->weight;
  Blocks blocks = {w.inputs, w.spec.col_block, w.spec.col_offset};
  return for_each_row(*call, [&, count = blocks.count()](i64 row, float* x) {
    for (i64 block = 0; block < count; block++)
      encode_block(w, row, block, x + blocks.start(block), blocks.stop(block) - blocks.start(block));
    i64 bytes = w.dtype == kI8 ? w.inputs : w.inputs / 2;
    uint8_t* __restrict out = (uint8_t*)call->out + row * bytes;
    if (w.dtype == kI8)
      for (i64 i = 0; i < bytes; i++) out[i] = uint8_t(int32_t(x[i]));
    else
      pack_nibbles(x, bytes, out);
  });
}

END_OF_KERNELS
