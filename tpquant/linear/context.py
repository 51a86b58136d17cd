"""What one call of a layer has to do with the other ranks."""

from typing import NamedTuple

from tpquant.comm.group import Group
from tpquant.sharding.layout import Layout


class TPContext(NamedTuple):
    group: Group
    layout: Layout  # of the weight's outputs or inputs
    splits_inputs: bool = False
    reduces: bool = False  # the ranks add their partial sums; without this, that is left to the caller
    scatter_dim: int | None = None  # each rank then keeps its `torch.chunk` of this leading dim


NO_TP = TPContext(Group("", rank=0, size=1), Layout(dim=0, size=0, ranges=((),)))
