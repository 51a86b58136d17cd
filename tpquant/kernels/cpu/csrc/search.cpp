// The search for each int4 group's scale and zero point. It gives the bits of reference/search.py, which explains it.
#include "support.h"

namespace {

constexpr float kStretches[] = {1.06f, 0.98f, 0.9f, 0.82f};
constexpr int kDroppedBits = 20;

float storable(float scale, float smallest) {
  scale = float_of((bits_of(std::abs(scale)) + (1 << (kDroppedBits - 1))) & -(1u << kDroppedBits));
  return scale < 8 * smallest ? std::ceil(scale * (1 / smallest)) * smallest : scale;
}

INLINE int32_t error_of(float steps, float rounded, float zero, float importance) {
  float missed = steps - std::min(std::max(rounded, -zero), 15 - zero);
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
      float steps = x[i] * inverse, rounded = (steps + 0x1.8p23f) - 0x1.8p23f;
      errors[0] += error_of(steps, rounded, zeros[0], importance[i]);
      errors[1] += error_of(steps, rounded, zeros[1], importance[i]);
    }
    for (int z = 0; z < 2; z++)
      if (float error = float(errors[z]) * relative * relative; error < least)
        least = error, best_scale = scale, best_zero = uint8_t(zeros[z]);
  }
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

END_OF_KERNELS
