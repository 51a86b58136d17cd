// The kernel of blocked_matmul.h for AMX, whose eight tiles each hold 16 rows of 64 bytes.
//
// The left operand is 16 rows of the weight as they are stored, and the right one is 16 lines of a strip of tokens.
// A step multiplies two of each: the high and the low bytes of int16 tokens, or two strips of int8 ones.
#pragma once
#include "blocked_matmul.h"

#ifdef HAS_AMX
namespace blocked {

struct alignas(kLine) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

template <typename TokenCode>
class Tiles {
 public:
  using Code = TokenCode;
  static constexpr i64 kPlanes = sizeof(Code), kShift = 0;
  static constexpr i64 kPanel = 32, kPass = 2 * kStrip / kPlanes, kShortestRun = kPass;

  // A strip takes as long with one token as with 16.
  static bool pays(i64 tokens) { return tokens >= (kPlanes == 2 ? 8 : 12); }

  // The configuration belongs to the thread, which torch's kernels also configure, so it is loaded for each call.
  explicit Tiles(const Tokens<Tiles>& x) : x(x), packed(kPanel * x.lines * kLine) { amx::configure(&kTileConfig); }
  ~Tiles() { amx::release(); }
  bool has_memory() const { return packed.data; }

  void multiply(Panel& panel, bool is_first_pass, i64 token, i64 tokens, i64 (*sums)[kPanel]) {
    if (is_first_pass) weights = can_stay_in_place(panel) ? in_place(panel) : pack(panel);
    for (i64 line = 0; line < x.lines; line += kChunk) {
      if (kPlanes == 2 || tokens > kStrip)
        fill_parts<true>(panel, x.strip(token), line);
      else
        fill_parts<false>(panel, x.strip(token), line);
      add_transposed<kPlanes == 2 ? 8 : 0>(parts[0], std::min(tokens, kStrip), sums);
      if (kPlanes == 2)
        add_transposed<0>(parts[1], tokens, sums);
      else
        add_transposed<0>(parts[1], tokens - kStrip, sums + kStrip);
    }
  }

 private:
  static constexpr i64 kChunk = 1024;  // lines: 65,536 products of less than 2^15 fit int32

  struct Lines {
    const uint8_t* data;
    i64 row_stride, line_stride;
  };

  const Tokens<Tiles>& x;
  Scratch<uint8_t> packed;
  Lines weights = {};
  alignas(kLine) int32_t parts[2][kPanel][kStrip] = {};

  // What follows a row meets the zeros that end each token, so it only has to be the weight's own memory.
  // Rows a power of two apart share cache sets, so a panel that is read often is copied, unless it is a copy already.
  bool can_stay_in_place(const Panel& panel) const {
    const Weight& w = panel.weight;
    i64 stop = (panel.first + kPanel - 1) * w.row_stride + x.lines * kLine;
    return panel.count == kPanel && stop <= w.readable_codes && (panel.passes <= 2 || w.upcoming);
  }

  static Lines in_place(const Panel& panel) {
    return {row_codes(panel.weight, panel.first), panel.weight.row_stride, kLine};
  }

  Lines pack(const Panel& shared) {
    const Weight w = shared.weight;  // stores of bytes could change anything that is not local
    const Panel panel = {w, shared.first, shared.count, 0, 0};
    uint8_t* out = packed.data;
    for (i64 row = 0, lines = x.lines; row < kPanel; row++)
      for (i64 line = 0; line < lines; line++)
        panel.copy(row, line * kLine, kLine, out + (line * kPanel + row) * kLine);
    return {out, kLine, kPanel * kLine};
  }

  // Tiles 0 to 3 hold sums, 4 and 5 the upper and lower rows of the panel, and 6 and 7 the tokens.
  template <bool HasSecond>
  void fill_parts(Panel& panel, const uint8_t* strip, i64 first_line) {
    constexpr bool kSecondIsSigned = kPlanes == 1;
    i64 lines = std::min(kChunk, x.lines - first_line), fetches = ceil_div(kPanel, panel.passes);
    i64 stride = weights.row_stride, step = weights.line_stride, second = x.strip_bytes;
    const uint8_t *rows = weights.data + first_line * step, *tokens = strip + first_line * kStrip * kLine;
    Prefetcher ahead = {panel.ahead, kLine};
    amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    for (i64 line = 0; line < lines; line++, rows += step, tokens += kStrip * kLine) {
      amx::load<4>(rows, stride);
      amx::stream<6>(tokens, kLine);
      amx::mul_add<0, 4, 6, true>();
      if constexpr (HasSecond) amx::stream<7>(tokens + second, kLine), amx::mul_add<1, 4, 7, kSecondIsSigned>();
      amx::load<5>(rows + 16 * stride, stride);
      amx::mul_add<2, 5, 6, true>();
      if constexpr (HasSecond) amx::mul_add<3, 5, 7, kSecondIsSigned>();
      for (i64 i = 0; i < fetches; i++) ahead.advance();
    }
    amx::store<0>(parts[0][0], kLine), amx::store<2>(parts[0][16], kLine);
    if constexpr (HasSecond) amx::store<1>(parts[1][0], kLine), amx::store<3>(parts[1][16], kLine);
    panel.ahead = ahead.address;
  }
};

}  // namespace blocked
#endif
