"""A float matmul in which one program adds all of an output's terms, in an order that no shape changes."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def ordered_matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    columns: tl.tensor,
    a_batch_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_depth_stride: tl.tensor,
    b_batch_stride: tl.tensor,
    b_depth_stride: tl.tensor,
    b_column_stride: tl.tensor,
    USES_TENSOR_CORES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes one tile of one matrix a program. Without tensor cores, an output is one chain of float32 FMAs."""
    program, row_tiles, column_tiles = tl.program_id(0), (rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS
    matrix = (program // row_tiles // column_tiles).to(tl.int64)
    m = (program % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    n = (program // row_tiles % column_tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    a_rows, b_columns = (
        a + matrix * a_batch_stride + m * a_row_stride,
        b + matrix * b_batch_stride + n * b_column_stride,
    )
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(a_rows + k[None, :] * a_depth_stride, mask=(m < rows) & (k[None, :] < depth), other=0.0)
        right = tl.load(b_columns + k[:, None] * b_depth_stride, mask=(n < columns) & (k[:, None] < depth), other=0.0)
        if USES_TENSOR_CORES:
            sums = tl.dot(left, right, sums)
        else:
            sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")
    sums = tl.where(sums == 0, 0.0, sums)  # a sum that underflows to -0 would show a last zero term
    tl.store(out + (matrix * rows + m) * columns + n, sums.to(out.dtype.element_ty), mask=(m < rows) & (n < columns))
