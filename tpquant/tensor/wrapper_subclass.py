"""The base of tpquant's tensor subclasses, which keep their data in other tensors."""

from typing import Any, ClassVar, NoReturn

from torch import Tensor

from tpquant._support import patches


class WrapperSubclass(Tensor):
    """A tensor with no memory of its own. What would read that works on its parts instead, or says what to do."""

    remedy: ClassVar[str]

    def parts(self) -> list[Tensor]:
        raise NotImplementedError

    def share_memory_(self) -> Any:
        for part in self.parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts())

    def data_ptr(self) -> int:
        return 0

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self.remedy)

    # `storage` is where safetensors and `save_pretrained` end up.
    storage = numpy = tolist = __array__ = __dlpack__ = _refuse


patches.let_dtensors_share_memory()
