// The inner loops of attention: a tile of up to kRows queries against a few pages.
//
// A score adds its features one after another, and an output its keys. Vectors run across keys in the first and across
// features in the second, so tiles, pages and the vector width change no bit.
#pragma once
#include "functions.h"

namespace attention {

using simd::Floats, simd::kLanes;

constexpr i64 kSegment = 256;                                   // keys that share a softmax. It decides the last bits.
constexpr i64 kMostRows = 192;                                  // queries that pass over a segment together
constexpr i64 kMostPages = (kSegment + kMostRows) / kPage + 1;  // under a sliding window, each starts at its own key
constexpr i64 kScores = (kMostPages + 4) * kPage;               // for each query, with room for a last, whole tile
constexpr int kRows = 6;
constexpr float kLowest = -3e38f;  // unlike minus infinity, it can be taken from itself

// The vectors across a tile of R rows.
template <int R>
constexpr int kWidth = R <= 3 || simd::kRegisters == 32 ? 4 : 2;

constexpr i64 item_size(Dtype dtype) { return dtype == kF32 ? 4 : dtype == kI8 ? 1 : 2; }

template <Dtype Type>
INLINE Floats load_as_floats(const char* p) {
  if constexpr (Type == kF32)
    return simd::load((const float*)p);
  else
    return simd::upcast<Type>(p);
}

// Consecutive pages of one KV head: in the cache, or unpacked to floats for many queries.
struct Pages {
  i64 count, key_size, value_size;
  const char* keys[kMostPages];
  const char* values[kMostPages];
  const char* next_keys[kMostPages];  // those that are needed after these
  i64 value_stride, panel_stride;     // in bytes: from a value to the next, and from 16 of its features to the next 16
};

// Adds `left[r] * right[v]` to each sum, reading whichever leaves more registers free only once.
template <Dtype Type, int R, int V, i64 Stride>
INLINE void add_products(const float* left, const char* const (&right)[V], i64 offset, Floats (&sums)[R][V]) {
  if constexpr (R < V) {
    Floats rows[R];
    UNROLL for (int r = 0; r < R; r++) rows[r] = simd::splat(left[r * Stride]);
    UNROLL for (int v = 0; v < V; v++) {
      Floats column = load_as_floats<Type>(right[v] + offset);
      UNROLL for (int r = 0; r < R; r++) sums[r][v] = simd::mul_add(rows[r], column, sums[r][v]);
    }
  } else {
    Floats columns[V];
    UNROLL for (int v = 0; v < V; v++) columns[v] = load_as_floats<Type>(right[v] + offset);
    UNROLL for (int r = 0; r < R; r++) {
      Floats row = simd::splat(left[r * Stride]);
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = simd::mul_add(row, columns[v], sums[r][v]);
    }
  }
}

// Writes the scores of `rows` queries, which are laid out as [key_size, kRows], against the pages in [first, stop).
// Pages that are read InPlace have left the CPU's caches since the last token, so it prefetches their values meanwhile.
template <Dtype Type, bool InPlace, int R = kRows>
void score(const float* queries, i64 rows, const Pages& pages, i64 first, i64 stop, float* scores) {
  if constexpr (R > 1)
    if (rows < R) return score<Type, InPlace, R - 1>(queries, rows, pages, first, stop, scores);
  constexpr int V = kWidth<R>, kPageVectors = kPage / kLanes, kPages = V / kPageVectors;
  constexpr i64 kItem = item_size(Type);
  i64 size = pages.key_size, step = kPage * kItem * pages.value_size / std::max<i64>(size, 1);
  for (i64 page = first; page < stop; page += kPages) {
    const char *keys[V], *ahead[kPages];
    UNROLL for (int v = 0; v < V; v++) keys[v] =
        pages.keys[std::min(page + v / kPageVectors, stop - 1)] + v % kPageVectors * kLanes * kItem;
    UNROLL for (int i = 0; i < kPages; i++) ahead[i] = pages.values[std::min(page + i, stop - 1)];
    Floats sums[R][V];
    UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = simd::splat(0);
    _Pragma("GCC unroll 2") for (i64 d = 0; d < size; d++) {
      UNROLL for (int i = 0; i < kPages * InPlace; i++) __builtin_prefetch(ahead[i] + d * step, 0, 2);
      add_products<Type, R, V, 1>(queries + d * kRows, keys, d * kPage * kItem, sums);
    }
    UNROLL for (int i = 0; i < R * V; i++)
        simd::store(scores + i / V * kScores + page * kPage + i % V * kLanes, sums[i / V][i % V]);
  }
}

// Adds the weighted values in [first, stop) to V vectors of R outputs, from feature `d` on.
template <Dtype Type, bool InPlace, int R, int V>
void mix_features(const float* weights, const Pages& pages, i64 first, i64 stop, i64 d, float* out, i64 pitch) {
  constexpr i64 kItem = item_size(Type), kBytes = V * kLanes * kItem;
  Floats sums[R][V];
  i64 offsets[V], stride = pages.value_stride;
  UNROLL for (int v = 0; v < V; v++) offsets[v] =
      InPlace ? (d + v * kLanes) * kItem
              : (d / 16 + v * kLanes / 16) * pages.panel_stride + (d % 16 + v * kLanes % 16) * kItem;
  UNROLL for (int i = 0; i < R * V; i++) sums[i / V][i % V] = simd::load(out + i / V * pitch + d + i % V * kLanes);
  for (i64 page = first / kPage; page * kPage < stop; page++) {
    const char *values[V], *ahead = pages.next_keys[page] + d * kPage * kItem;
    UNROLL for (int v = 0; v < V; v++) values[v] = pages.values[page] + offsets[v];
    i64 end = std::min(stop - page * kPage, kPage);
    for (i64 key = std::max<i64>(first - page * kPage, 0); key < end; key++) {
      UNROLL for (int line = 0; line < kBytes * InPlace; line += 64)
          __builtin_prefetch(ahead + key * kBytes + line, 0, 2);
      add_products<Type, R, V, kScores>(weights + page * kPage + key, values, key * stride, sums);
    }
  }
  UNROLL for (int i = 0; i < R * V; i++) simd::store(out + i / V * pitch + d + i % V * kLanes, sums[i / V][i % V]);
}

// Adds the weighted values in [first, stop) to `rows` outputs. InPlace, it prefetches the next keys meanwhile.
template <Dtype Type, bool InPlace, int R = kRows>
void mix(const float* weights, i64 rows, const Pages& pages, i64 first, i64 stop, float* out, i64 pitch) {
  if constexpr (R > 1)
    if (rows < R) return mix<Type, InPlace, R - 1>(weights, rows, pages, first, stop, out, pitch);
  i64 d = 0;
  for (; d + kWidth<R> * kLanes <= pages.value_size; d += kWidth<R> * kLanes)
    mix_features<Type, InPlace, R, kWidth<R>>(weights, pages, first, stop, d, out, pitch);
  for (; d < pages.value_size; d += kLanes)
    mix_features<Type, InPlace, R, 1>(weights, pages, first, stop, d, out, pitch);
}

// 2^x for x <= 0, to about two ulps. It gives 0 below 2^-100, which keeps slow subnormals out of the sums.
INLINE float power_of_two(float x) {
  float shifted = x + 0x1.8000fep23f, r = x - (shifted - 0x1.8000fep23f);  // its low bits are the result's exponent
  float series = __builtin_fmaf(__builtin_fmaf(0.00132647269f, r, 0.00967151266f), r, 0.0555073374f);
  series = __builtin_fmaf(__builtin_fmaf(series, r, 0.240222421f), r, 0.693146978f);
  return x < -100.f ? 0.f : __builtin_fmaf(series, r, 1.f) * float_of(bits_of(shifted) << 23);
}

// A softmax under way: the highest score, in base 2, and the sum of the weights relative to it.
struct Softmax {
  float peak, total;
};

// Replaces scores with unnormalized weights. `key_scales` is null, or the scales of int8 keys.
inline Softmax exponentiate(float* __restrict scores, i64 count, const float* key_scales, float scale, float cap) {
  for (i64 i = 0; key_scales && i < count; i++) scores[i] *= key_scales[i];
  for (i64 i = 0; cap && i < count; i++) scores[i] = soft_cap(scores[i] * scale, cap);
  float factor = (cap ? 1 : scale) * float(M_LOG2E), peaks[16];
  i64 padded = round_up(count, 16);  // what follows the scores is spare, and whole vectors are faster
  std::fill_n(peaks, 16, kLowest);
  for (i64 i = 0; i < padded; i += 16) {
#pragma omp simd
    for (int lane = 0; lane < 16; lane++) {
      float x = scores[i + lane] = lane < int(count - i) ? scores[i + lane] * factor : -INFINITY;
      peaks[lane] = x > peaks[lane] ? x : peaks[lane];
    }
  }
  float peak = largest(peaks, 16);
  return {peak, ordered_sum(padded, [&](i64 i) { return scores[i] = power_of_two(scores[i] - peak); })};
}

}  // namespace attention
