"""The one way through a linear layer.

layer.py is the way in. autograd.py has the Function, ops.py what a compiled graph calls, and stages.py the work.
"""

from tpquant.tensor.linear.layer import linear
from tpquant.tensor.linear.meeting import ALONE, Meeting

__all__ = ["ALONE", "Meeting", "linear"]
