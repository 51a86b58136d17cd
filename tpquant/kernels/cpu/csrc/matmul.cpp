// A float matmul in which each output is one chain of fused multiply-adds along the depth.
//
// Vectors run across columns, and a sum that waits between blocks stays a float. So no tile, thread or vector width
// changes a bit, and neither does a term that is zero.
#include "support.h"

namespace {

using simd::Floats, simd::kLanes;

// A tile of sums is kRows by kPanel, and stays in registers. A panel is that many columns of the right operand.
constexpr int kRows = simd::kRegisters == 32 ? 8 : 6, kPanel = 2 * kLanes;
constexpr int kFewRows = 4;  // up to here, a transposed panel is used as it is loaded, and never stored
// A block's rows stay in the L2 cache, and one panel of it in L1.
constexpr i64 kBlockRows = 264, kBlockDepth = 256, kBlockPanels = 512 / kPanel;

// Calls use(k, v, vector) for the k in 16 bytes, in order: vector v of a panel whose columns are contiguous.
template <Dtype Type, typename Use>
INLINE void transpose_step(const char* panel, i64 stride, size_t offset, int v, Use use) {
  Floats words[4];
  simd::load_columns(panel + v * kLanes * stride + offset, stride, words);
  if constexpr (Type == kF32) {
    UNROLL for (int i = 0; i < 4; i++) use(offset / 4 + i, v, words[i]);
  } else {
    UNROLL for (int i = 0; i < 8; i++) use(offset / 2 + i, v, simd::half_of<Type>(words[i / 2], i % 2));
  }
}

// The same for all of a `depth` that is whole steps. The columns are `stride` bytes apart.
template <Dtype Type, typename Use>
INLINE void transpose(const char* panel, i64 stride, i64 depth, Use use) {
  size_t bytes = depth * (Type == kF32 ? 4 : 2), offset = 0;
  for (; offset + 64 <= bytes; offset += 64) {
    // Each column is fetched ahead, and past its end, the same column of the next panel.
    size_t later = offset + std::min<size_t>(512, bytes);
    const char* ahead = later < bytes ? panel + later : panel + kPanel * stride + (later - bytes);
    // One vector's cache lines are used up first: a stride that is a power of two puts them all in one set.
    UNROLL for (int v = 0; v < 2; v++) {
#pragma GCC unroll 1
      for (int step = 0; step < 64; step += 16) {
        transpose_step<Type>(panel, stride, offset + step, v, use);
        UNROLL for (int i = 0; i < kLanes / 4; i++, ahead += stride) __builtin_prefetch(ahead, 0, 2);
      }
    }
  }
  for (; offset < bytes; offset += 16) {
    UNROLL for (int v = 0; v < 2; v++) transpose_step<Type>(panel, stride, offset, v, use);
  }
}

// Some rows of the left operand as floats, and their sums for one panel.
struct Tile {
  const float* left;
  i64 left_pitch;
  float* sums;
  i64 sums_pitch;

  template <int R>
  INLINE void load(Floats (&acc)[R][2]) const {
    UNROLL for (int i = 0; i < 2 * R; i++) acc[i / 2][i % 2] = simd::load(sums + i / 2 * sums_pitch + i % 2 * kLanes);
  }

  template <int R>
  INLINE void store(Floats (&acc)[R][2]) const {
    UNROLL for (int i = 0; i < 2 * R; i++) simd::store(sums + i / 2 * sums_pitch + i % 2 * kLanes, acc[i / 2][i % 2]);
  }

  Tile from(i64 row, i64 k) const {
    return {left + row * left_pitch + k, left_pitch, sums + row * sums_pitch, sums_pitch};
  }
};

// Adds to R rows, or as many as are left, from a packed panel: `[depth, kPanel]` floats.
template <int R>
void add_packed(const Tile tile, i64 rows, const float* panel, i64 depth) {
  if constexpr (R > 1)
    if (rows < R) return add_packed<R - 1>(tile, rows, panel, depth);
  Floats acc[R][2];
  tile.load(acc);
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; k++) {
    Floats right[2] = {simd::load(panel + k * kPanel), simd::load(panel + k * kPanel + kLanes)};
    UNROLL for (int r = 0; r < R; r++) {
      Floats left = simd::splat(tile.left[r * tile.left_pitch + k]);
      UNROLL for (int v = 0; v < 2; v++) acc[r][v] = simd::mul_add(left, right[v], acc[r][v]);
    }
  }
  tile.store(acc);
}

// The same from a panel whose columns are contiguous.
template <Dtype Type, int R>
void add_transposed(const Tile tile, i64 rows, const char* panel, i64 stride, i64 depth) {
  if constexpr (R > 1)
    if (rows < R) return add_transposed<Type, R - 1>(tile, rows, panel, stride, depth);
  Floats acc[R][2];
  tile.load(acc);
  transpose<Type>(panel, stride, depth, [&](i64 k, int v, Floats right) {
    UNROLL for (int r = 0; r < R; r++) acc[r][v] =
        simd::mul_add(simd::splat(tile.left[r * tile.left_pitch + k]), right, acc[r][v]);
  });
  tile.store(acc);
}

template <Dtype Type>
void pack_transposed(const char* panel, i64 stride, i64 depth, float* packed) {
  transpose<Type>(panel, stride, depth,
                  [&](i64 k, int v, Floats right) { simd::store(packed + k * kPanel + v * kLanes, right); });
}

// Adds the products with a panel of the right operand, which starts at element `start`.
template <Dtype Type>
void add_panel(const MatmulCall& c, Tile tile, i64 rows, i64 start, i64 depth, i64 columns) {
  constexpr i64 kSize = Type == kF32 ? 4 : 2;
  alignas(64) float packed[kBlockDepth * kPanel];
  i64 depth_stride = c.right.strides[1], column_stride = c.right.strides[2], stride = column_stride * kSize;
  for (i64 k = 0, count; k < depth; k += count) {
    i64 at = start + k * depth_stride, whole = (depth - k) / 8 * 8;
    const char* panel = (const char*)c.right.data + at * kSize;
    count = std::min(kBlockDepth, depth - k);
    if (depth_stride == 1 && columns == kPanel && whole) {
      if (rows <= kFewRows) {
        add_transposed<Type, kFewRows>(tile.from(0, k), rows, panel, stride, count = whole);
        continue;
      }
      pack_transposed<Type>(panel, stride, count = std::min(count, whole), packed);
    } else if (column_stride == 1 && columns == kPanel) {
      for (i64 i = 0; i < count; i++) {
        __builtin_prefetch(panel + (i * depth_stride + 2 * kPanel) * kSize, 0, 2);
        read_floats(c.right.data, Type, at + i * depth_stride, kPanel, packed + i * kPanel);
      }
    } else {  // an edge, or neither dim is contiguous
      alignas(64) float staged[kPanel * kBlockDepth];
      i64 pitch = round_up(count, 4);
      std::fill_n(staged, kPanel * pitch, 0.f);
      for (i64 i = 0; i < columns; i++)
        gather_floats(c.right.data, Type, at + i * column_stride, depth_stride, count, staged + i * pitch);
      pack_transposed<kF32>((const char*)staged, 4 * pitch, pitch, packed);
    }
    for (i64 row = 0; row < rows; row += kRows) add_packed<kRows>(tile.from(row, k), rows - row, packed, count);
  }
}

// A few rows are bound by memory, so they take the depth in the steps that read the right operand most in order.
i64 depth_step(const MatmulCall& c) {
  if (c.right.strides[1] == 1) return c.rows <= kFewRows ? 4096 : kBlockDepth;
  return c.rows <= kRows && c.columns > 8 * kPanel ? 16 : kBlockDepth;
}

// Computes a range of the panels of all blocks of rows of all matrices.
Status multiply(const MatmulCall& c, i64 block_rows, i64 begin, i64 end) {
  auto add = c.dtype == kF32 ? add_panel<kF32> : c.dtype == kBF16 ? add_panel<kBF16> : add_panel<kF16>;
  i64 panels = ceil_div(c.columns, kPanel), blocks = ceil_div(c.rows, block_rows), step = depth_step(c);
  // A pitch that is a power of two would put every row in the same cache set.
  i64 left_pitch = round_up(std::min(step, c.depth), 16) + 16;
  i64 sums_pitch = (std::min(panels, kBlockPanels) + 1) * kPanel;
  Scratch<float> scratch(block_rows * (left_pitch + sums_pitch));
  if (!scratch.data) return kOutOfMemory;
  float *left = scratch.data, *sums = left + block_rows * left_pitch;
  for (i64 at = begin, count; at < end; at += count) {
    count = std::min({kBlockPanels, panels - at % panels, end - at});
    i64 matrix = at / panels / blocks, first_row = at / panels % blocks * block_rows;
    i64 first_column = at % panels * kPanel, rows = std::min(block_rows, c.rows - first_row);
    i64 columns = std::min(count * kPanel, c.columns - first_column);
    const i64 *left_strides = c.left.strides, *right_strides = c.right.strides;
    for (i64 row = 0; row < rows; row++) std::fill_n(sums + row * sums_pitch, count * kPanel, 0.f);
    for (i64 k = 0; k < c.depth; k += step) {
      i64 depth = std::min(step, c.depth - k);
      for (i64 row = 0; row < rows; row++) {
        i64 start = matrix * left_strides[0] + (first_row + row) * left_strides[1] + k * left_strides[2];
        gather_floats(c.left.data, c.dtype, start, left_strides[2], depth, left + row * left_pitch);
      }
      for (i64 column = 0; column < columns; column += kPanel) {
        i64 start = matrix * right_strides[0] + k * right_strides[1] + (first_column + column) * right_strides[2];
        Tile tile = {left, left_pitch, sums + column, sums_pitch};
        add(c, tile, rows, start, depth, std::min<i64>(kPanel, columns - column));
      }
    }
    for (i64 row = 0; row < rows; row++) {
      float* row_sums = sums + row * sums_pitch;
      for (i64 i = 0; i < columns; i++) row_sums[i] += 0.f;  // a sum that underflows to -0 would show a last zero term
      write_floats(row_sums, columns, c.out, c.dtype, (matrix * c.rows + first_row + row) * c.columns + first_column);
    }
  }
  return kOk;
}

Matrices transposed(const Matrices& x) { return {x.data, {x.strides[0], x.strides[2], x.strides[1]}}; }

}  // namespace

int tpq_matmul(const MatmulCall* call) {
  MatmulCall c = *call;
  if (!c.batch || !c.rows || !c.columns) return kOk;
  if (c.columns == 1) {  // the output lies in memory as one row does, and a row fills the vectors
    c.left = transposed(call->right), c.right = transposed(call->left);
    std::swap(c.rows, c.columns);
  }
  i64 block_rows = ceil_div(c.rows, ceil_div(c.rows, kBlockRows));
  i64 panels = c.batch * ceil_div(c.rows, block_rows) * ceil_div(c.columns, kPanel);
  i64 cost = panels * kPanel * c.depth * (block_rows + 8) / 8;
  return in_parallel(panels, 1, c.threads, cost,
                     [&](i64 begin, i64 end) { return multiply(c, block_rows, begin, end); });
}

END_OF_KERNELS
