// Writes keys and values to a paged cache, rounded as `encode` in reference/attention.py does.
#include "support.h"

namespace {

// Leaves a head's values within the range of the cache's type, and returns their scale.
float fit(float* x, i64 size, Dtype from, Dtype to) {
  if (to == kI8) {
    float scale = float_of(peak_bits(x, size)) / 127;
    for (i64 d = 0; d < size; d++) {
      float code = x[d] / scale;
      x[d] = code == code ? std::min(std::max(code, -127.f), 127.f) : 0;
    }
    return scale;
  }
  if (to == from) return 1;
  float largest = to == kF16 ? 65504 : from == kF16 ? 65280 : 0x1.fep127f;
  for (i64 d = 0; d < size; d++) {
    float magnitude = __builtin_fabsf(x[d]);
    x[d] = magnitude > largest && magnitude < INFINITY ? __builtin_copysignf(largest, x[d]) : x[d];
  }
  return 1;
}

// Writes floats `stride` elements apart.
void scatter(const float* __restrict x, i64 size, void* data, Dtype dtype, i64 start, i64 stride) {
  if (dtype == kF32)
    for (i64 d = 0; d < size; d++) ((float*)data)[start + d * stride] = x[d];
  if (dtype == kBF16)
    for (i64 d = 0; d < size; d++) ((uint16_t*)data)[start + d * stride] = to_bfloat(x[d]);
  if (dtype == kF16)
    for (i64 d = 0; d < size; d++) ((uint16_t*)data)[start + d * stride] = simd::to_half(x[d]);
  if (dtype == kI8)
    for (i64 d = 0; d < size; d++) ((int8_t*)data)[start + d * stride] = int8_t(__builtin_rintf(x[d]));
}

void store_head(const StoreCall& c, i64 token, i64 head, float* row) {
  const Cache& cache = c.cache;
  i64 page = c.slots[token] / kPage, block = head * cache.pages + page, within = c.slots[token] % kPage;
  auto read = [&](const Strided& x, i64 size, int which) {
    read_floats(x.data, x.dtype, token * x.strides[1] + head * x.strides[2], size, row);
    float scale = fit(row, size, x.dtype, cache.dtype);
    if (cache.scales) cache.scales[(2 * (page * cache.heads + head) + which) * kPage + within] = scale;
  };
  read(c.key, cache.key_size, 0);
  scatter(row, cache.key_size, cache.keys, cache.dtype, block * kPage * cache.key_size + within, kPage);
  read(c.value, cache.value_size, 1);
  scatter(row, cache.value_size, cache.values, cache.dtype, (block * kPage + within) * cache.value_size, 1);
}

}  // namespace

int tpq_store(const StoreCall* call) {
  const StoreCall& c = *call;
  for (i64 token = 0; token < c.tokens; token++)
    if (uint64_t(c.slots[token]) >= uint64_t(c.cache.pages * kPage)) return kOutsideCache;
  i64 width = c.cache.key_size + c.cache.value_size, count = c.cache.heads * c.tokens;
  return in_parallel(count, 1, c.threads, 4 * count * width, [&](i64 begin, i64 end) {
    Scratch<float> row(width);
    if (!row.data) return kOutOfMemory;
    for (i64 at = begin; at < end; at++) store_head(c, at % c.tokens, at / c.tokens, row.data);
    return kOk;
  });
}

END_OF_KERNELS
