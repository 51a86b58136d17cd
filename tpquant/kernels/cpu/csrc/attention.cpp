// Attention over a paged cache. A token's result depends only on the list of keys that it sees.
//
// A score adds its features one after another, and an output its keys. Vectors run across keys in the first and across
// features in the second, so tiles, pages and the vector width change no bit.
#include "functions.h"

namespace {

using simd::Floats, simd::kLanes;

constexpr i64 kRun = 8;  // tokens of one sequence that pass over a page together
constexpr int kRows = 6, kOutputVectors = simd::kRegisters / 8;
constexpr int kPageVectors = kPage / kLanes, kPages = 2 / kPageVectors;  // a tile of scores is two vectors wide

i64 item_size(Dtype dtype) { return dtype == kF32 ? 4 : 2; }

// Pages that are needed soon. They have left the CPU's caches since the last token, and fetching them a line for
// each feature keeps memory busy while the core computes.
struct Ahead {
  const char* pages[2 * kPages];
  i64 step;
};

// The scores of R queries, or as many as are left, against kPages pages.
template <int R>
void score(const float* queries, i64 left, i64 size, const float* const* pages, float* scores, i64 stride,
           const Ahead& ahead) {
  if constexpr (R > 1)
    if (left < R) return score<R - 1>(queries, left, size, pages, scores, stride, ahead);
  Floats acc[R][2];
  UNROLL for (int r = 0; r < R; r++) acc[r][0] = acc[r][1] = simd::splat(0);
  const float *low = pages[0], *high = kPages == 2 ? pages[kPages - 1] : pages[0] + kLanes;
  for (i64 d = 0; d < size; d++) {
    UNROLL for (int i = 0; i < 2 * kPages; i++) __builtin_prefetch(ahead.pages[i] + d * ahead.step, 0, 2);
    Floats keys[2] = {simd::load(low + d * kPage), simd::load(high + d * kPage)};
    UNROLL for (int r = 0; r < R; r++) {
      Floats query = simd::splat(queries[r * size + d]);
      UNROLL for (int v = 0; v < 2; v++) acc[r][v] = simd::mul_add(query, keys[v], acc[r][v]);
    }
  }
  UNROLL for (int i = 0; i < 2 * R; i++) simd::store(scores + i / 2 * stride + i % 2 * kLanes, acc[i / 2][i % 2]);
}

// Adds `count` weighted values to V vectors of R outputs, or as many as are left.
template <int R, int V>
void mix(const float* weights, i64 left, i64 stride, const float* values, i64 count, i64 size, float* out) {
  if constexpr (R > 1)
    if (left < R) return mix<R - 1, V>(weights, left, stride, values, count, size, out);
  Floats acc[R][V], value[V];
  UNROLL for (int i = 0; i < R * V; i++) acc[i / V][i % V] = simd::load(out + i / V * size + i % V * kLanes);
  for (i64 key = 0; key < count; key++) {
    UNROLL for (int v = 0; v < V; v++) value[v] = simd::load(values + key * size + v * kLanes);
    UNROLL for (int r = 0; r < R; r++) {
      Floats weight = simd::splat(weights[r * stride + key]);
      UNROLL for (int v = 0; v < V; v++) acc[r][v] = simd::mul_add(weight, value[v], acc[r][v]);
    }
  }
  UNROLL for (int i = 0; i < R * V; i++) simd::store(out + i / V * size + i % V * kLanes, acc[i / V][i % V]);
}

// Replaces scores with unnormalized weights, and returns their sum. A sink is a key with no value.
float exponentiate(float* scores, i64 count, float scale, float cap, float sink) {
  i64 padded = round_up(count, 16);  // what follows the scores is spare, and whole vectors are faster
  for (i64 i = 0; i < padded; i++) scores[i] *= scale;
  for (i64 i = 0; cap && i < padded; i++) scores[i] = soft_cap(scores[i], cap);
  std::fill(scores + count, scores + padded, -INFINITY);
  float peak = largest(scores, padded, sink);
  for (i64 i = 0; i < padded; i++) scores[i] = exp_negative(scores[i] - peak);
  return ordered_sum(padded, [&](i64 i) { return scores[i]; }) + exp_negative(sink - peak);
}

// Consecutive tokens of one sequence, for the queries of one KV head.
struct Run {
  const AttentionCall& c;
  i64 kv_head, begin, end;

  // Where a page of the sequence starts, in units of a head's size.
  i64 place(i64 page) const {
    return (c.table[c.spans[begin].sequence * c.table_width + page] * c.cache.heads + kv_head) * kPage;
  }

  // A page's rows as floats, `pitch` apart. They are copied to `spare` only if need be.
  const float* floats(const void* data, i64 start, i64 rows, i64 size, i64 pitch, float* spare) const {
    if (c.cache.dtype == kF32 && size == pitch) return (const float*)data + start;
    if (size == pitch) return read_floats(data, c.cache.dtype, start, rows * size, spare), spare;
    std::fill_n(spare, rows * pitch, 0.f);
    for (i64 row = 0; row < rows; row++)
      read_floats(data, c.cache.dtype, start + row * size, size, spare + row * pitch);
    return spare;
  }

  const char* address(const void* data, i64 size, i64 page) const {
    return (const char*)data + place(page) * size * item_size(c.cache.dtype);
  }

  Status attend() const {
    i64 group = c.heads / c.cache.heads, rows = (end - begin) * group, key_size = c.cache.key_size;
    i64 value_size = c.cache.value_size, pitch = round_up(value_size, kLanes), first = INT64_MAX, stop = 0;
    for (i64 token = begin; token < end; token++)
      first = std::min(first, c.spans[token].first), stop = std::max(stop, c.spans[token].stop);
    i64 first_page = first / kPage, stop_page = std::max(ceil_div(stop, kPage), first_page);
    i64 stride = (stop_page - first_page + 2) * kPage, spare_size = kPages * kPage * std::max(key_size, pitch);
    Scratch<float> scratch(spare_size + rows * (stride + pitch + key_size + 1));
    if (!scratch.data) return kOutOfMemory;
    float *spare = scratch.data, *scores = spare + spare_size, *out = scores + rows * stride;
    float *queries = out + rows * pitch, *sums = queries + rows * key_size;

    for (i64 row = 0; row < rows; row++) {
      i64 at = (begin + row / group) * c.query.strides[1] + (kv_head * group + row % group) * c.query.strides[2];
      read_floats(c.query.data, c.query.dtype, at, key_size, queries + row * key_size);
      std::fill_n(scores + (row + 1) * stride - 2 * kPage, 2 * kPage, 0.f);
    }
    for (i64 page = first_page; page < stop_page; page += kPages) {
      const float* keys[kPages];
      Ahead ahead = {{}, kPage * item_size(c.cache.dtype)};
      for (int i = 0; i < kPages; i++) {
        i64 current = std::min(page + i, stop_page - 1), size = kPage * key_size;
        keys[i] = floats(c.cache.keys, place(current) * key_size, 1, size, size, spare + i * size);
        ahead.pages[2 * i] = address(c.cache.keys, key_size, std::min(current + kPages, stop_page - 1));
        ahead.pages[2 * i + 1] = address(c.cache.values, value_size, current);
      }
      for (i64 row = 0; row < rows; row += kRows, ahead.step = 0)
        score<kRows>(queries + row * key_size, rows - row, key_size, keys,
                     scores + row * stride + (page - first_page) * kPage, stride, ahead);
    }
    for (i64 row = 0; row < rows; row++) {
      Span span = c.spans[begin + row / group];
      float sink = c.sinks ? c.sinks[kv_head * group + row % group] : -INFINITY;
      float* row_scores = scores + row * stride + span.first - first_page * kPage;
      sums[row] = span.first < span.stop ? exponentiate(row_scores, span.stop - span.first, c.scale, c.cap, sink) : 1;
    }
    std::fill_n(out, rows * pitch, 0.f);
    for (i64 page = first_page; page < stop_page; page++) {
      const float* values = floats(c.cache.values, place(page) * value_size, kPage, value_size, pitch, spare);
      for (i64 token = begin; token < end; token++) {
        i64 from = std::max(c.spans[token].first, page * kPage);
        i64 count = std::min(c.spans[token].stop, (page + 1) * kPage) - from;
        for (i64 head = 0; head < group && count > 0; head += kRows) {
          i64 row = (token - begin) * group + head, d = 0;
          const float *weights = scores + row * stride + from - first_page * kPage;
          const float* first_value = values + from % kPage * pitch;
          for (; d + kOutputVectors * kLanes <= pitch; d += kOutputVectors * kLanes)
            mix<kRows, kOutputVectors>(weights, group - head, stride, first_value + d, count, pitch,
                                       out + row * pitch + d);
          for (; d < pitch; d += kLanes)
            mix<kRows, 1>(weights, group - head, stride, first_value + d, count, pitch, out + row * pitch + d);
        }
      }
    }
    for (i64 row = 0; row < rows; row++) {
      float *row_out = out + row * pitch, sum = sums[row];
      for (i64 d = 0; d < pitch; d++) row_out[d] /= sum;
      i64 head = (begin + row / group) * c.heads + kv_head * group + row % group;
      write_floats(row_out, value_size, c.out, c.query.dtype, head * value_size);
    }
    return kOk;
  }
};

// How many keys the tokens see in all, or -1 if one of them is outside the cache.
i64 count_keys(const AttentionCall& c) {
  i64 total = 0;
  for (i64 token = 0; token < c.tokens; token++) {
    Span span = c.spans[token];
    if (span.sequence < 0 || span.sequence >= c.sequences || span.first < 0 || span.first > span.stop) return -1;
    if (span.stop > c.table_width * kPage) return -1;
    for (i64 at = 0; at < span.stop; at += kPage)
      if (uint64_t(c.table[span.sequence * c.table_width + at / kPage]) >= uint64_t(c.cache.pages)) return -1;
    total += span.stop - span.first;
  }
  return total;
}

}  // namespace

int tpq_attend(const AttentionCall* call) {
  const AttentionCall& c = *call;
  i64 keys = count_keys(c);
  if (keys < 0) return kOutsideCache;
  return in_parallel(c.cache.heads * c.tokens, 1, c.threads, keys * c.heads * c.cache.key_size, [&](i64 at, i64 last) {
    while (at < last) {
      i64 begin = at % c.tokens, end = begin + 1, most = std::min({kRun, last - at, c.tokens - begin});
      while (end - begin < most && c.spans[end].sequence == c.spans[begin].sequence) end++;
      if (Status status = Run{c, at / c.tokens, begin, end}.attend()) return status;
      at += end - begin;
    }
    return kOk;
  });
}

template <typename Bits>
static void store(const StoreCall& c) {
  const Cache& cache = c.cache;
  for (i64 head = 0; head < cache.heads; head++)
    for (i64 token = 0; token < c.tokens; token++) {
      i64 page = (c.slots[token] / kPage * cache.heads + head) * kPage, within = c.slots[token] % kPage;
      auto head_of = [&](const Strided& x) { return (const Bits*)x.data + token * x.strides[1] + head * x.strides[2]; };
      std::copy_n(head_of(c.value), cache.value_size, (Bits*)cache.values + (page + within) * cache.value_size);
      const Bits* key = head_of(c.key);
      for (i64 d = 0; d < cache.key_size; d++) ((Bits*)cache.keys)[page * cache.key_size + d * kPage + within] = key[d];
    }
}

int tpq_store(const StoreCall* call) {
  for (i64 token = 0; token < call->tokens; token++)
    if (uint64_t(call->slots[token]) >= uint64_t(call->cache.pages * kPage)) return kOutsideCache;
  call->cache.dtype == kF32 ? store<uint32_t>(*call) : store<uint16_t>(*call);
  return kOk;
}

END_OF_KERNELS
