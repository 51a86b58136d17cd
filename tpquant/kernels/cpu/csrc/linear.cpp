// A quantized linear layer: prepare the tokens, then share the weight's rows among threads.
#include "activations.h"
#include "float_matmul.h"
#include "grouped_floats.h"
#include "grouped_integers.h"
#include "integer_matmul.h"
#include "nested.h"
#ifdef __x86_64__
#include "amx_matmul.h"
#include "blocked_matmul.h"
#endif

namespace {

Blocks groups_of(const LinearCall& call) { return {call.width, call.weight.spec.group, call.weight.spec.group_offset}; }

// Calls visit(token, values) with each token as floats. It has `left` zeros before it, and `right` after it.
template <typename Visit>
Status for_each_token(const LinearCall& call, Visit visit, i64 left = 0, i64 right = 0) {
  return in_parallel(call.tokens, 1, call.threads, call.tokens * call.width * 4, [&](i64 begin, i64 end) {
    Scratch<float> padded(left + call.width + right);
    if (!padded.data) return kOutOfMemory;
    float* values = std::fill_n(padded.data, left, 0.f);
    std::fill_n(values + call.width, right, 0.f);
    for (i64 token = begin; token < end; token++) {
      read_floats(call.x, call.x_dtype, token * call.width, call.width, values);
      visit(token, values);
    }
    return kOk;
  });
}

// Replaces one group of a token with its codes, and returns its scale.
float encode_group(const LinearCall& call, i64 token, i64 group, float* values) {
  Blocks groups = groups_of(call);
  i64 start = groups.start(group), count = groups.stop(group) - start;
  float scale = call.x_scales ? call.x_scales[token * groups.count() + group]
                              : scale_for(values + start, count, call.weight.spec);
  encode(values + start, count, scale, call.weight.spec.activations);
  return scale;
}

template <typename Work>
Status share_rows(const LinearCall& call, Work work) {
  const Weight& w = call.weight;
  return in_parallel(w.outputs, 16, call.threads, w.outputs * w.inputs * call.tokens, work);
}

bool is_nested(const LinearCall& call) { return call.weight.spec.extra == kRowScale; }

// Runs an 8-bit kernel, multiply(call, begin, end), on some rows. A nested weight reaches it as tiles of int8.
template <typename Multiply>
Status on_bytes(const LinearCall& call, i64 begin, i64 end, Multiply multiply, i64 tile_rows = 32) {
  return is_nested(call) ? nested::in_tiles(call, begin, end, tile_rows, multiply) : multiply(call, begin, end);
}

Status nested_by_few_tokens(const LinearCall& call) {
  nested::Layout layout(call.weight);
  i64 width = layout.width, cells = nested::padded_cells(layout);
  Scratch<uint8_t> bytes(call.tokens * 2 * width);
  Scratch<int16_t> sums(call.tokens * 2 * cells);
  if (!bytes.data || !sums.data) return kOutOfMemory;
  nested::Token tokens[kFewTokens];
  auto prepare = [&](i64 token, float* values) {
    tokens[token] = {bytes.data + token * 2 * width, sums.data + token * 2 * cells, encode_group(call, token, 0, values)};
    nested::arrange(values - layout.left, layout, tokens[token]);
  };
  if (Status status = for_each_token(call, prepare, layout.left, width - layout.left - call.width)) return status;
  return share_rows(call, [&](i64 begin, i64 end) { return nested::few_tokens(call, layout, tokens, begin, end); });
}

template <typename Code>
Status dot_linear(const LinearCall& call) {
  constexpr i64 kLine = 64 / sizeof(Code), kShift = integer_matmul::Products<Code>::kShift;
  i64 width = call.width, stride = round_up(width, kLine) + kLine;  // off a power of two, to spread over cache sets
  Scratch<Code> codes(call.tokens * stride);
  Scratch<float> scales(call.tokens);
  Scratch<i64> starts(call.tokens);
  if (!codes.data || !scales.data || !starts.data) return kOutOfMemory;
  Status status = for_each_token(call, [&](i64 token, float* values) {
    Code* row = codes.data + token * stride;
    scales.data[token] = encode_integers(call, token, values, row);
    std::fill(row + width, row + stride, 0);
    starts.data[token] = kShift ? -kShift * sum_of(row, width) : 0;
  });
  if (status) return status;
  integer_matmul::Tokens<Code> x = {codes.data, stride, scales.data, starts.data};
  auto multiply = [&](const LinearCall& bytes, i64 begin, i64 end) { return integer_matmul::run(bytes, x, begin, end); };
  return share_rows(call, [&](i64 begin, i64 end) { return on_bytes(call, begin, end, multiply); });
}

#ifdef __x86_64__
template <typename Kernel>
Status blocked_linear(const LinearCall& call) {
  blocked::Tokens<Kernel> x(call);
  if (Status status = x.fill(call)) return status;
  return share_rows(call, [&](i64 begin, i64 end) {
    Kernel kernel(x);
    if (!kernel.has_memory()) return kOutOfMemory;
    for (i64 token = 0, length = blocked::run_length<Kernel>(call); token < call.tokens; token += length) {
      auto multiply = [&](const LinearCall& bytes, i64 first, i64 stop) {
        return blocked::run(bytes, x, kernel, token, std::min(length, call.tokens - token), first, stop), kOk;
      };
      if (Status status = on_bytes(call, begin, end, multiply, Kernel::kPanel)) return status;
    }
    return kOk;
  });
}
#endif

// Picks the fastest kernel for this many tokens, whose codes fit the given type. All give the same sums.
template <typename Code>
Status integer_linear(const LinearCall& call) {
  if (call.weight.dtype != kI8 && !is_nested(call)) return kUnknownElement;
  using Plain = std::conditional_t<sizeof(Code) == 1, integer_matmul::Narrowest, Code>;
#ifdef HAS_AMX
  using Amx = blocked::Tiles<Code>;
  if (call.extension == kAmx && Amx::pays(call.tokens)) return blocked_linear<Amx>(call);
#endif
#ifdef HAS_AVX_VNNI
  using AvxVnni = blocked::Vectors<Code, kAvxVnni>;
  if (call.extension == kAvxVnni && AvxVnni::pays(call.tokens)) return blocked_linear<AvxVnni>(call);
#endif
#ifdef __x86_64__
  if (blocked::Vectors<Plain>::pays(call.tokens)) return blocked_linear<blocked::Vectors<Plain>>(call);
#endif
  return dot_linear<Plain>(call);
}

template <Dtype Code>
Status grouped_integer_linear(const LinearCall& call) {
  grouped::Layout<Code> layout(call.weight);
  i64 width = layout.width, stride = round_up(width + width / 4, 64) + 32;
  Scratch<int16_t> codes(call.tokens * stride);
  Scratch<float> scales(call.tokens);
  Scratch<grouped_integers::Loads> loads(call.tokens);
  if (!codes.data || !scales.data || !loads.data) return kOutOfMemory;
  auto prepare = [&](i64 token, float* values) {
    scales.data[token] = encode_group(call, token, 0, values);
    grouped_integers::arrange<Code>(values - layout.left, width, codes.data + token * stride);
    if (call.tokens > kFewTokens) loads.data[token] = grouped_integers::loads_of(codes.data + token * stride, width);
  };
  if (Status status = for_each_token(call, prepare, layout.left, width - layout.left - call.width)) return status;
  grouped_integers::Tokens x = {codes.data, stride, scales.data, loads.data};
  return share_rows(call, [&](i64 begin, i64 end) { return grouped_integers::run(call, layout, x, begin, end); });
}

// arrange(token, out) writes a token that has been padded to `width`, and multiply(tokens, begin, end) does some rows.
template <typename Arrange, typename Multiply>
Status float_linear(const LinearCall& call, i64 left, i64 width, Arrange arrange, Multiply multiply) {
  i64 stride = round_up(width, kStep) + kStep, padded = round_up(call.tokens, 4);
  Scratch<float> prepared(padded * stride);
  if (!prepared.data) return kOutOfMemory;
  if (call.tokens > kFewTokens) std::fill(prepared.data + call.tokens * stride, prepared.data + padded * stride, 0.f);
  Blocks groups = groups_of(call);
  auto prepare = [&](i64 token, float* values) {
    for (i64 group = 0; call.weight.spec.quantizes_input && group < groups.count(); group++) {
      float scale = encode_group(call, token, group, values);
      for (i64 k = groups.start(group), stop = groups.stop(group); k < stop; k++) values[k] *= scale;
    }
    float* row = prepared.data + token * stride;
    arrange(values - left, row);
    std::fill(row + width, row + stride, 0.f);
  };
  if (Status status = for_each_token(call, prepare, left, width - left - call.width)) return status;
  float_matmul::Tokens x = {prepared.data, stride};
  return share_rows(call, [&](i64 begin, i64 end) {
#ifdef HAS_SUBNORMAL_GUARD
    simd::SubnormalGuard guard;
#endif
    return multiply(x, begin, end);
  });
}

template <Dtype Code>
Status bytes_by_floats(const LinearCall& call) {
  return float_linear(
      call, 0, call.width, [&](const float* token, float* out) { std::copy_n(token, call.width, out); },
      [&](const auto& x, i64 begin, i64 end) {
        return on_bytes(call, begin, end, [&](const LinearCall& bytes, i64 first, i64 stop) {
          return float_matmul::run<Code>(bytes, x, first, stop);
        });
      });
}

template <Dtype Code>
Status nibbles_by_floats(const LinearCall& call) {
  grouped::Layout<Code> layout(call.weight);
  return float_linear(
      call, layout.left, layout.width,
      [&](const float* token, float* out) { grouped_floats::arrange(token, layout.width, out); },
      [&](const auto& x, i64 begin, i64 end) { return grouped_floats::run(call, layout, x, begin, end); });
}

}  // namespace

int tpq_linear(const LinearCall* call) {
  const Spec& spec = call->weight.spec;
  Dtype code = call->weight.dtype;
  if (spec.unit && code == kU4) return grouped_integer_linear<kU4>(*call);
  if (spec.unit && code == kI8) return grouped_integer_linear<kI8>(*call);
  if (spec.exact && is_nested(*call) && nested::multiplies_directly(*call)) return nested_by_few_tokens(*call);
  if (spec.exact) {
    bool fits_bytes = spec.activations.largest <= 127;
    return fits_bytes ? integer_linear<int8_t>(*call) : integer_linear<int16_t>(*call);
  }
  switch (is_nested(*call) ? kI8 : code) {
    case kI8:
      return bytes_by_floats<kI8>(*call);
    case kE4M3:
      return bytes_by_floats<kE4M3>(*call);
    case kE5M2:
      return bytes_by_floats<kE5M2>(*call);
    case kU4:
      return nibbles_by_floats<kU4>(*call);
    case kE2M1:
      return nibbles_by_floats<kE2M1>(*call);
    default:
      return kUnknownElement;
  }
}

int tpq_activation_scales(const LinearCall* call) {
  Blocks groups = groups_of(*call);
  return for_each_token(*call, [&](i64 token, float* values) {
    for (i64 group = 0, count = groups.count(); group < count; group++)
      call->x_scales[token * count + group] =
          scale_for(values + groups.start(group), groups.stop(group) - groups.start(group), call->weight.spec);
  });
}

int tpq_finish(const LinearCall* call) {
  if (is_nested(*call)) {
    LinearCall finishing = nested::as_int8(*call);
    return tpq_finish(&finishing);
  }
  i64 outputs = call->width;
  if (call->x_dtype != kI64)
    return for_each_token(*call, [&](i64 token, float* values) { emit(*call, token, 0, outputs, values); });
  return in_parallel(call->tokens, 1, call->threads, call->tokens * outputs * 8, [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; token++)
      for (i64 row = 0; row < outputs; row += 64)
        emit(*call, token, row, std::min<i64>(64, outputs - row), (const i64*)call->x + token * outputs + row,
             call->x_scales[token]);
    return kOk;
  });
}

int tpq_dequantize(const LinearCall* call) {
  const Weight& w = call->weight;
  if (w.dtype != kI8 && !is_nested(*call)) return kUnknownElement;
  return in_parallel(w.outputs, 16, call->threads, w.outputs * w.inputs * 4, [&](i64 begin, i64 end) {
    Scratch<float> values(w.inputs + 2 * kStep);
    if (!values.data) return kOutOfMemory;
    return on_bytes(*call, begin, end, [&](const LinearCall& bytes, i64 first, i64 stop) {
      for (i64 row = first; row < stop; row++) {
        float_matmul::dequantize<kI8>(bytes.weight, row, 0, w.inputs, values.data);
        write_floats(values.data, w.inputs, call->out, call->out_dtype, row * w.inputs);
      }
      return kOk;
    });
  });
}

END_OF_KERNELS
