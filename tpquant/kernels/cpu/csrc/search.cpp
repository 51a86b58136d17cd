// The searches for an int4 group's scale and zero point, or step and base. They give the bits of reference/search.py,
// which explains them.
#include "rounding.h"

namespace {

constexpr float kStretches[] = {1.06f, 0.98f, 0.9f, 0.82f};
constexpr int kDroppedBits = 20;

float storable(float scale, float smallest) {
  scale = float_of((bits_of(std::abs(scale)) + (1 << (kDroppedBits - 1))) & -(1u << kDroppedBits));
  return scale < 8 * smallest ? std::ceil(scale * (1 / smallest)) * smallest : scale;
}

INLINE int32_t error_of(float steps, float nearest, float zero, float importance) {
  float missed = steps - std::min(std::max(nearest, -zero), 15 - zero);
  return int32_t(std::min(missed * missed, 64.f) * 0x1p24f * importance);
}

void search_group(const SearchCall& call, const float* x, const float* importance, float& best_scale,
                  uint8_t& best_zero) {
  // As integers, positive floats keep their order and negative ones reverse it. These loops take whole vectors.
  int32_t high_bits = 0;
  uint32_t low_bits = bits_of(-0.f);
  for (i64 i = 0; i < call.size; i++) {
    high_bits = std::max(high_bits, int32_t(bits_of(x[i])));
    low_bits = std::max(low_bits, bits_of(x[i]));
  }
  float low = float_of(low_bits), high = float_of(high_bits), least = INFINITY;
  float covering = call.symmetric ? std::max(high * (1.f / 7), low * (-1.f / 8)) : high * (1.f / 15) - low * (1.f / 15);
  float widest = storable(covering * kStretches[0], call.smallest);
  best_scale = std::isfinite(low) && std::isfinite(high) ? widest : NAN;
  best_zero = 8;
  for (float stretch : kStretches) {
    float scale = storable(covering * stretch, call.smallest), inverse = 1 / scale, relative = scale / widest;
    if (!(scale > 0 && best_scale > 0)) return;
    float centering = std::floor(7.5f - (high + low) * 0.5f * inverse);
    float zeros[2] = {std::clamp(centering, 0.f, 15.f), std::clamp(centering + 1, 0.f, 15.f)};
    if (call.symmetric) zeros[0] = zeros[1] = 8;
    i64 errors[2] = {};
    for (i64 i = 0; i < call.size; i++) {
      float steps = x[i] * inverse, nearest = rounded(steps);
      errors[0] += error_of(steps, nearest, zeros[0], importance[i]);
      errors[1] += error_of(steps, nearest, zeros[1], importance[i]);
    }
    for (int z = 0; z < 2; z++)
      if (float error = float(errors[z]) * relative * relative; error < least)
        least = error, best_scale = scale, best_zero = uint8_t(zeros[z]);
  }
}

// The nested search takes the same group of this many rows at once, one to a lane. Its loops over them are vectorized.
constexpr int kRows = 16;
#define EACH_ROW _Pragma("GCC unroll 1") for (int r = 0; r < kRows; r++)

constexpr float kNarrowings[] = {0, 1, 2}, kShifts[] = {0, -0.375f, 0.375f}, kSnap = 0x1.8p13f;
constexpr int kShiftCount = sizeof kShifts / sizeof *kShifts;

// `values` is [count, kRows], in units of each row's scale.
void search_pairs(const float* __restrict values, const float* __restrict weights, i64 count, int32_t* __restrict best) {
  float low[kRows], high[kRows], least[kRows], total_weight = 0;
  EACH_ROW low[r] = high[r] = values[r], least[r] = INFINITY, best[r] = 0;
  for (i64 i = 0; i < count; i++) {
    total_weight += weights[i];
    EACH_ROW {
      float value = values[i * kRows + r];
      low[r] = value < low[r] ? value : low[r], high[r] = value > high[r] ? value : high[r];
    }
  }
  for (float narrowing : kNarrowings) {
    float step[kRows], inverse[kRows], bases[kShiftCount][kRows], offsets[kShiftCount][kRows];
    float pulls[kShiftCount][kRows] = {}, errors[kShiftCount][kRows] = {};
    auto fitted = [&](float base, int r) { return clamped(base, -128, 127 - 15 * step[r]); };
    EACH_ROW {
      step[r] = clamped(std::ceil((high[r] - low[r]) * (1.f / 15)) - narrowing, 1, 17), inverse[r] = 1 / step[r];
      UNROLL for (int s = 0; s < kShiftCount; s++) {
        bases[s][r] = fitted(rounded((high[r] + low[r]) * 0.5f + step[r] * (kShifts[s] - 7.5f)), r);
        offsets[s][r] = bases[s][r] * inverse[r];
      }
    }
    for (i64 i = 0; i < count; i++)
      EACH_ROW {
        float scaled = values[i * kRows + r] * inverse[r];
        UNROLL for (int s = 0; s < kShiftCount; s++) {
          float steps = scaled - offsets[s][r], missed = steps - rounded_within(steps, 0, 15);
          float weighed = missed * weights[i];
          pulls[s][r] += weighed, errors[s][r] += weighed * missed;
        }
      }
    for (int s = 0; s < kShiftCount; s++)
      EACH_ROW {
        float pull = pulls[s][r] * step[r], error = errors[s][r] * step[r] * step[r];
        float base = fitted(bases[s][r] + rounded(pull / total_weight), r), moved = base - bases[s][r];
        float loss = error + moved * (moved * total_weight - 2 * pull);
        int32_t pair = int32_t(base * 256 + step[r]);
        best[r] = loss < least[r] ? pair : best[r], least[r] = loss < least[r] ? loss : least[r];
      }
  }
}

// `scale_for` in formats/casts.py, for int8.
float row_scale_for(const float* x, i64 width) {
  float scale = float(double(float_of(peak_bits(x, width))) / 127);
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

// Writes the codes of a row that has its pairs. `x` is room for it.
void encode_row(const NestedSearchCall& call, i64 row, float* __restrict x) {
  Blocks groups = {call.width, call.size, 0};
  read_floats(call.x.data, call.x.dtype, row * call.x.stride, call.width, x);
  float scale = call.row_scales[row];
  for (i64 group = 0, count = groups.count(); group < count; group++) {
    int16_t pair = call.pairs[row * count + group];
    for (i64 k = groups.start(group), stop = groups.stop(group); k < stop; k++) x[k] = nested_code(x[k], scale, pair);
  }
  pack_nibbles(x, call.width / 2, call.codes + row * (call.width / 2));
}

}  // namespace

int tpq_search(const SearchCall* call) {
  i64 groups = call->width / call->size;
  return in_parallel(call->rows, 1, call->threads, call->rows * call->width * 16, [&](i64 begin, i64 end) {
    Scratch<float> values(call->width);
    if (!values.data) return kOutOfMemory;
    for (i64 row = begin; row < end; row++) {
      read_floats(call->x.data, call->x.dtype, row * call->x.stride, call->width, values.data);
      for (i64 group = 0, at = row * groups; group < groups; group++, at++)
        search_group(*call, values.data + group * call->size, call->importance + group * call->size, call->scales[at],
                     call->zeros[at]);
    }
    return kOk;
  });
}

int tpq_search_nested(const NestedSearchCall* call) {
  Blocks groups = {call->width, call->size, 0};
  i64 size = std::min(call->size, call->width), count = groups.count();
  return in_parallel(call->rows, kRows, call->threads, call->rows * call->width * 16, [&](i64 begin, i64 end) {
    Scratch<float> rows(kRows * call->width), values(kRows * size);
    if (!rows.data || !values.data) return kOutOfMemory;
    for (i64 top = begin; top < end; top += kRows) {
      for (i64 r = 0, width = call->width; r < kRows; r++) {
        i64 row = std::min(top + r, end - 1);
        float* x = rows.data + r * width;
        read_floats(call->x.data, call->x.dtype, row * call->x.stride, width, x);
        if (call->codes) call->row_scales[row] = row_scale_for(x, width);
        float scale = call->row_scales[row];
        for (i64 k = 0; k < width; k++) x[k] = (clamped(nan_to_zero(x[k] / scale), -127, 127) + kSnap) - kSnap;
      }
      for (i64 group = 0; group < count; group++) {
        i64 start = groups.start(group), length = groups.stop(group) - start;
        for (i64 r = 0; r < kRows; r++) {
          const float* x = rows.data + r * call->width + start;
#pragma GCC unroll 8
          for (i64 i = 0; i < length; i++) values.data[i * kRows + r] = x[i];
        }
        int32_t pairs[kRows];
        search_pairs(values.data, call->importance + start, length, pairs);
        for (i64 r = 0; r < kRows && top + r < end; r++) call->pairs[(top + r) * count + group] = int16_t(pairs[r]);
      }
      for (i64 row = top; call->codes && row < std::min(top + kRows, end); row++) encode_row(*call, row, rows.data);
    }
    return kOk;
  });
}

END_OF_KERNELS
