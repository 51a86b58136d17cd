"""Collectives that move no data, for trying out code that may fail on some ranks alone."""

from torch import Tensor

from tpquant.comm.process_group import ProcessGroupTransport


class FakeTransport(ProcessGroupTransport):
    """Gives results of the shapes that they would have if every rank did what this one does."""

    def __init__(self, size: int) -> None:
        self._size = size

    def all_reduce(self, x: Tensor, op: str) -> Tensor:
        return x.clone()

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self._size, *x.shape).clone()

    def all_to_all(self, x: Tensor) -> Tensor:
        return x.clone()

    def uneven_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return x.new_zeros((sum(received), *x.shape[1:]))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return x[0].clone()
