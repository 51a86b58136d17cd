// Attention of one new token over the filled part of a cache. A head's result depends on that head alone.
#include "support.h"

namespace {

using simd::Floats;

constexpr i64 kBlock = 16;  // cached tokens handled at a time

// exp(x) for x <= 0, to about an ulp, in a form that the compiler vectorizes.
INLINE float exp_negative(float x) {
  x = x < -87.f ? -87.f : x;
  float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f, series = 1.f / 5040;
  UNROLL for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) series = series * r + 1.f / factorial;
  return series * float_of((bits_of(shifted) + 127) << 23);
}

// Replaces scores with unnormalized weights, and returns their sum.
float exponentiate(float* scores, i64 count, float scale) {
  float peak = scores[0], lanes[8] = {}, sum = 0;
#pragma omp simd reduction(max : peak)
  for (i64 i = 1; i < count; i++) peak = scores[i] > peak ? scores[i] : peak;
  for (i64 i = 0; i < count; i++) scores[i] = exp_negative((scores[i] - peak) * scale);
  std::fill(scores + count, scores + round_up(count, 8), 0.f);
  for (i64 i = 0; i < count; i += 8)
    for (int lane = 0; lane < 8; lane++) lanes[lane] += scores[i + lane];
  for (float lane : lanes) sum += lane;
  return sum;
}

// Calls visit(token, count, rows) on blocks of cached rows, as floats.
template <typename Visit>
INLINE void for_each_block(const AttentionCall& c, const void* cache, i64 start, i64 length, float* spare,
                           Visit visit) {
  for (i64 token = 0; token < length; token += kBlock) {
    i64 count = std::min(kBlock, length - token), at = (start + token) * c.head_dim;
    if (c.dtype != kF32) read_floats(cache, c.dtype, at, count * c.head_dim, spare);
    visit(token, count, c.dtype == kF32 ? (const float*)cache + at : spare);
  }
}

// Adds weighted rows to V vectors of an output.
template <int V>
INLINE void add_rows(const float* weights, const float* rows, i64 count, i64 stride, float* out) {
  Floats acc[V];
  UNROLL for (int v = 0; v < V; v++) acc[v] = simd::load(out + 8 * v);
  for (i64 row = 0; row < count; row++) {
    Floats weight = simd::splat(weights[row]);
    UNROLL for (int v = 0; v < V; v++) acc[v] = simd::mul_add(weight, simd::load(rows + row * stride + 8 * v), acc[v]);
  }
  UNROLL for (int v = 0; v < V; v++) simd::store(out + 8 * v, acc[v]);
}

Status attend(const AttentionCall& c, i64 kv_head) {
  i64 dim = c.head_dim, group = c.heads / c.kv_heads, position = *c.position;
  i64 length = c.window ? std::min(c.window, position + 1) : position + 1, stride = round_up(length, kBlock);
  i64 start = kv_head * c.capacity + position + 1 - length, row_bytes = dim * (c.dtype == kF32 ? 4 : 2);
  memcpy((char*)c.keys + (start + length - 1) * row_bytes, (const char*)c.key + kv_head * row_bytes, row_bytes);
  memcpy((char*)c.values + (start + length - 1) * row_bytes, (const char*)c.value + kv_head * row_bytes, row_bytes);

  Scratch<float> scratch(group * (stride + 2 * dim + 1) + kBlock * dim);
  if (!scratch.data) return kOutOfMemory;
  float *scores = scratch.data, *queries = scores + group * stride, *out = queries + group * dim;
  float *spare = out + group * dim, *sums = spare + kBlock * dim;
  read_floats(c.query, c.dtype, kv_head * group * dim, group * dim, queries);
  for_each_block(c, c.keys, start, length, spare, [&](i64 token, i64 count, const float* rows) {
    for (i64 row = 0; row < count; row += 4) {
      // The cache has left the CPU's since the last token. Fetch later keys, and the values needed afterwards.
      for (i64 at = (start + token + row) * row_bytes, stop = at + 4 * row_bytes; at < stop; at += 64) {
        __builtin_prefetch((const char*)c.keys + at + 2048);
        __builtin_prefetch((const char*)c.values + at, 0, 2);
      }
      for (i64 head = 0; head < group; head++) {
        Floats acc[4];
        UNROLL for (int r = 0; r < 4; r++) acc[r] = simd::splat(0);
        for (i64 d = 0; d < dim; d += 8) {
          Floats query = simd::load(queries + head * dim + d);
          UNROLL for (int r = 0; r < 4; r++) acc[r] =
              simd::mul_add(query, simd::load(rows + std::min(row + r, count - 1) * dim + d), acc[r]);
        }
        simd::totals(acc, scores + head * stride + token + row);
      }
    }
  });
  for (i64 head = 0; head < group; head++)
    sums[head] = exponentiate(scores + head * stride, length, c.scale);
  std::fill_n(out, group * dim, 0.f);
  for_each_block(c, c.values, start, length, spare, [&](i64 token, i64 count, const float* rows) {
    for (i64 head = 0; head < group; head++) {
      const float* weights = scores + head * stride + token;
      i64 d = 0;
      for (; d + 64 <= dim; d += 64) add_rows<8>(weights, rows + d, count, dim, out + head * dim + d);
      for (; d < dim; d += 8) add_rows<1>(weights, rows + d, count, dim, out + head * dim + d);
    }
  });
  for (i64 head = 0; head < group; head++)
    for (i64 d = 0; d < dim; d++) out[head * dim + d] /= sums[head];
  write_floats(out, group * dim, c.out, c.dtype, kv_head * group * dim);
  return kOk;
}

}  // namespace

int tpq_attend(const AttentionCall* call) {
  if (*call->position < 0 || *call->position >= call->capacity) return kCacheFull;
  i64 cost = *call->position * call->heads * call->head_dim;
  return in_parallel(call->kv_heads, 1, call->threads, cost, [&](i64 begin, i64 end) {
    for (i64 kv_head = begin; kv_head < end; kv_head++)
      if (Status status = attend(*call, kv_head)) return status;
    return kOk;
  });
}

END_OF_KERNELS
