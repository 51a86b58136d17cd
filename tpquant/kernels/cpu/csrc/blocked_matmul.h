// int8 weights times many integer tokens, summed exactly, on x86.
//
// Each 32-bit lane belongs to one token, so no vector is summed across its lanes, as those of integer_matmul.h are.
// Only the tokens are interleaved for that. The weight keeps its rows, and passes in panels that stay in cache.
//
// A kernel, here `Vectors` or amx_matmul.h's `Tiles`, lives on one thread and has:
//   Code, kPlanes   the type of a token's codes; with two planes, their high and low bytes are stored apart
//   kShift          what it adds to each weight
//   kPanel, kPass   the rows and the tokens of one call of `multiply`
//   kShortestRun    the fewest tokens for which a panel is worth preparing again
//   pays(tokens)    whether it is faster than integer_matmul.h
#pragma once
#include "activations.h"
#include "extensions.h"
#include "weights.h"

namespace blocked {

constexpr i64 kLine = 64;   // bytes
constexpr i64 kStrip = 16;  // tokens. A strip's first line has four bytes of each, its second the next four, and so on.

template <typename Kernel>
class Tokens {
  using Code = typename Kernel::Code;
  static constexpr i64 kPlanes = Kernel::kPlanes, kPerLine = kLine * kPlanes / sizeof(Code);

 public:
  const i64 lines, strip_bytes;  // that one plane of a token fills, and of a strip
  Scratch<uint8_t> bytes;
  Scratch<float> scales;
  Scratch<i64> starts;  // of each token's sums, which cancel the weights' shift

  explicit Tokens(const LinearCall& call)
      : lines(ceil_div(call.width, kPerLine)),
        strip_bytes(kStrip * lines * kLine),
        bytes(ceil_div(call.tokens, kStrip) * kPlanes * strip_bytes),
        scales(call.tokens),
        starts(call.tokens) {}

  // The strip that this token is in. Its second plane follows it, or else the next strip.
  INLINE uint8_t* strip(i64 token) const { return bytes.data + token / kStrip * kPlanes * strip_bytes; }

  // Quantizes the call's tokens. Zeros fill the last line and the last strip.
  Status fill(const LinearCall& call) {
    if (!bytes.data || !scales.data || !starts.data) return kOutOfMemory;
    return in_parallel(call.tokens, kStrip, call.threads, call.tokens * call.width * 4, [&](i64 begin, i64 end) {
      i64 width = call.width, padded = lines * kPerLine, stride = (lines * kPlanes | 1) * kLine;
      Scratch<float> floats(width);
      Scratch<Code> whole(padded);
      Scratch<uint8_t> rows(kStrip * stride);
      if (!floats.data || !whole.data || !rows.data) return kOutOfMemory;
      for (i64 first = begin; first < end; first += kStrip) {
        i64 count = std::min(kStrip, end - first);
        for (i64 i = 0, token = first; i < count; i++, token++) {
          uint8_t* row = rows.data + i * stride;
          Code* codes = kPlanes == 1 ? (Code*)row : whole.data;
          const float* values = (const float*)call.x + token * width;
          if (call.x_dtype != kF32) read_floats(call.x, call.x_dtype, token * width, width, floats.data);
          scales.data[token] = encode_integers(call, token, call.x_dtype == kF32 ? values : floats.data, codes);
          std::fill(codes + width, codes + padded, 0);
          starts.data[token] = Kernel::kShift ? -Kernel::kShift * sum_of(codes, width) : 0;
          if constexpr (kPlanes == 2) split(codes, padded, row, row + padded);
        }
        std::fill(rows.data + count * stride, rows.data + kStrip * stride, 0);
        interleave(rows.data, stride, lines * kPlanes * kLine, strip(first));
      }
      return kOk;
    });
  }

 private:
  // A code is 256 * high + low, with a signed high byte and an unsigned low one.
  static void split(const Code* __restrict codes, i64 count, uint8_t* __restrict high, uint8_t* __restrict low) {
    for (i64 k = 0; k < count; k++) high[k] = uint8_t(codes[k] >> 8), low[k] = uint8_t(codes[k]);
  }

  static void interleave(const uint8_t* rows, i64 stride, i64 row_bytes, uint8_t* out) {
    for (i64 byte = 0; byte < row_bytes; byte += 16, out += 4 * kLine)
      UNROLL for (i64 token = 0; token < kStrip; token += simd::kLanes) {
        simd::Floats words[4];
        simd::load_columns((const char*)rows + token * stride + byte, stride, words);
        UNROLL for (int i = 0; i < 4; i++) simd::store((float*)(out + i * kLine) + token, words[i]);
      }
  }
};

// Some rows of the weight, which are multiplied by `passes` lots of tokens in turn.
struct Panel {
  const Weight& weight;
  i64 first, count, passes;
  uintptr_t ahead;  // the next codes to prefetch

  // Copies up to `size` codes of a row, and adds zeros to make that many.
  INLINE void copy(i64 row, i64 left, i64 size, uint8_t* out) const {
    const uint8_t* codes = row_codes(weight, first + std::min(row, count - 1)) + left;
    if (left + size <= weight.inputs) return (void)memcpy(out, codes, size);
    memcpy(memset(out, 0, size), codes, weight.inputs - left);
  }
};

// sums[token][row] += parts[row][token] * 2^Shift, for at least this many tokens.
template <int Shift, i64 Rows, i64 Width>
INLINE void add_transposed(const int32_t (&parts)[Rows][Width], i64 tokens, i64 (*sums)[Rows]) {
  for (i64 token = 0; token < tokens; token += 4)
    UNROLL for (i64 row = 0; row < Rows; row += simd::kLanes) {
      simd::Floats columns[4];
      simd::load_columns((const char*)&parts[row][token], sizeof parts[0], columns);
      UNROLL for (int i = 0; i < 4; i++) simd::add_to_longs<Shift>(columns[i], &sums[token + i][row]);
    }
}

// Multiplies two vectors of tokens by four bytes of a weight row, which every lane gets.
template <typename TokenCode, Extension With = kNoExtension>
class Vectors {
 public:
  using Code = TokenCode;
  static constexpr bool kIsBytes = sizeof(Code) == 1;  // then the weights must be unsigned
  static constexpr i64 kPlanes = 1, kShift = kIsBytes ? 128 : 0;
  static constexpr i64 kPanel = 48, kPass = 2 * simd::kLanes, kShortestRun = 256;

  static bool pays(i64 tokens) {
    i64 padded = round_up(tokens, simd::kLanes);
    if (With == kAvxVnni) return kIsBytes ? tokens >= 4 : 4 * padded <= 5 * tokens;
    return padded >= kPass && 16 * padded <= 17 * tokens;
  }

  explicit Vectors(const Tokens<Vectors>& x) : x(x), packed(kPanel * x.lines * kLine) {}
  bool has_memory() const { return packed.data; }

  void multiply(Panel& panel, bool is_first_pass, i64 token, i64 tokens, i64 (*sums)[kPanel]) {
    Prefetcher ahead = {panel.ahead, ceil_div(kRows * kPerLine, panel.passes)};
    uint8_t* weights = packed.data;
    for (i64 line = 0; line < x.lines; line += kChunk) {
      i64 lines = std::min(kChunk, x.lines - line);
      const uint8_t* strip = x.strip(token) + line * kStrip * kLine;
      for (i64 row = 0; row < panel.count; row += kRows) {
        if (is_first_pass) pack(panel, row, line, lines, weights);
        if (tokens > simd::kLanes)
          tile<2>(weights, strip, lines, parts + row, ahead);
        else
          tile<1>(weights, strip, lines, parts + row, ahead);
        if (panel.passes > 1) weights += lines * kRows * kLine;
      }
      add_transposed<0>(parts, tokens, sums);
    }
    panel.ahead = ahead.address;
  }

 private:
  static constexpr int kRows = 3 * simd::kRegisters / 8;  // their sums fill three quarters of the registers
  static constexpr i64 kPerLine = kLine / sizeof(Code);
  static constexpr i64 kChunk = 16;  // lines: 512 products of less than 2^22 fit int32

  const Tokens<Vectors>& x;
  Scratch<uint8_t> packed;
  alignas(kLine) int32_t parts[kPanel][kPass] = {};

  static INLINE simd::Ints mul_add(simd::Ints weights, simd::Ints tokens, simd::Ints sum) {
#ifdef HAS_AVX_VNNI
    if constexpr (With == kAvxVnni)
      return kIsBytes ? avx_vnni::mul_add_bytes(weights, tokens, sum) : avx_vnni::mul_add(weights, tokens, sum);
#endif
#ifdef HAS_BYTE_PRODUCTS
    if constexpr (kIsBytes) return simd::mul_add_bytes(weights, tokens, sum);
#endif
    return simd::mul_add(weights, tokens, sum);
  }

  static INLINE void pack_line(const uint8_t* codes, uint8_t* out) {
    UNROLL for (i64 byte = 0; byte < kLine; byte += sizeof(simd::Ints)) {
      simd::Ints weights = kIsBytes ? simd::load_unsigned(codes + byte) : simd::load_int8(codes + byte / 2);
      simd::store((int32_t*)(out + byte), weights);
    }
  }

  // Writes the first of these lines for each of kRows rows, then the second, and so on.
  static void pack(const Panel& panel, i64 row, i64 first_line, i64 lines, uint8_t* out) {
    i64 left = first_line * kPerLine, whole = std::min(lines, (panel.weight.inputs - left) / kPerLine);
    for (i64 r = 0; r < kRows; r++, out += kLine) {
      const uint8_t* codes = row_codes(panel.weight, panel.first + std::min(row + r, panel.count - 1)) + left;
      for (i64 line = 0; line < whole; line++) pack_line(codes + line * kPerLine, out + line * kRows * kLine);
      if (whole == lines) continue;
      uint8_t end[kPerLine];
      panel.copy(row + r, left + whole * kPerLine, kPerLine, end);
      pack_line(end, out + whole * kRows * kLine);
    }
  }

  template <int Count>
  __attribute__((noinline)) void tile(const uint8_t* weights, const uint8_t* strip, i64 lines, int32_t (*out)[kPass],
                                      Prefetcher& shared) const {
    Prefetcher ahead = shared;  // a local copy stays in registers
    i64 second = simd::kLanes < kStrip ? sizeof(simd::Ints) : x.strip_bytes;
    simd::Ints sums[kRows][Count];
    UNROLL for (int i = 0; i < kRows * Count; i++) sums[i / Count][i % Count] = simd::zero_ints();
    for (i64 line = 0; line < lines; line++, weights += (kRows - 1) * kLine) {
      ahead.advance<kRows * kPerLine / kLine>();
      for (const uint8_t* end = weights + kLine; weights < end; weights += 16, strip += 4 * kLine)
        UNROLL for (int word = 0; word < 4; word++) {
          simd::Ints tokens[Count];
          UNROLL for (int i = 0; i < Count; i++) tokens[i] = simd::load_codes(strip + word * kLine + i * second);
          UNROLL for (int r = 0; r < kRows; r++) {
            simd::Ints weight = simd::splat_word(weights + r * kLine + 4 * word);
            UNROLL for (int i = 0; i < Count; i++) sums[r][i] = mul_add(weight, tokens[i], sums[r][i]);
          }
        }
    }
    UNROLL for (int i = 0; i < kRows * Count; i++)
        simd::store(out[i / Count] + i % Count * simd::kLanes, sums[i / Count][i % Count]);
    shared = ahead;
  }
};

// How many tokens to take at a time, so that they stay in cache while the weight passes.
template <typename Kernel>
i64 run_length(const LinearCall& call) {
  i64 in_a_megabyte = (1 << 20) / (sizeof(typename Kernel::Code) * std::max<i64>(call.width, 1));
  return std::max(Kernel::kShortestRun, in_a_megabyte / Kernel::kPass * Kernel::kPass);
}

// A panel's outputs are too far apart, from token to token, for the CPU to fetch them ahead by itself.
INLINE void prefetch_outputs(const LinearCall& call, i64 token, i64 row, i64 count) {
  i64 size = call.out_dtype == kI64 ? 8 : call.out_dtype == kF32 ? 4 : 2;
  const char* out = (const char*)call.out + (token * call.weight.outputs + row) * size;
  for (i64 byte = 0; byte < count * size; byte += kLine) __builtin_prefetch(out + byte, 0, 2);
}

// Writes the outputs in rows [begin, end) for a run of tokens.
template <typename Kernel>
void run(const LinearCall& call, const Tokens<Kernel>& x, Kernel& kernel, i64 first_token, i64 tokens, i64 begin,
         i64 end) {
  constexpr i64 kPanel = Kernel::kPanel, kPass = Kernel::kPass;
  static_assert(kPanel <= 64, "the most that `emit` takes");
  alignas(kLine) i64 sums[kPass][kPanel] = {};
  for (i64 first = begin; first < end; first += kPanel) {
    i64 count = std::min(kPanel, end - first);
    Panel panel = {call.weight, first, count, ceil_div(tokens, kPass), upcoming_codes(call.weight, first + kPanel)};
    for (i64 done = 0; done < tokens; done += kPass) {
      i64 token = first_token + done, some = std::min(kPass, tokens - done);
      for (i64 t = 0; t < some; t++) {
        std::fill_n(sums[t], kPanel, x.starts.data[token + t]);
        prefetch_outputs(call, token + t, first, count);
      }
      kernel.multiply(panel, done == 0, token, some, sums);
      for (i64 t = 0; t < some; t++) emit(call, token + t, first, count, sums[t], x.scales.data[token + t]);
    }
  }
}

}  // namespace blocked
