"""The quantized linear layer, whole or split. Importing `aten` registers the matmul ops.

layer.py is the way in. autograd.py has the Function, ops.py what a compiled graph calls, and stages.py the work.
merging.py joins the layers of a compiled graph that read one input.
"""

from tpquant.linear import aten  # noqa: F401
from tpquant.linear.context import NO_TP, TPContext
from tpquant.linear.layer import linear

__all__ = ["NO_TP", "TPContext", "linear"]
