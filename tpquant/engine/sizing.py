"""Works out how large a cache should be for its requests."""

import bisect
import math

import torch

from tpquant._support.resources import memory_limit
from tpquant.comm.group import Group
from tpquant.engine.agreement import all_min
from tpquant.engine.block_manager import pages_in_a_window
from tpquant.engine.cache_layout import CacheLayout
from tpquant.engine.kv_cache import Size
from tpquant.engine.model_runner import step_tokens
from tpquant.kernels.functions import PAGE

_SHARE_OF_MEMORY = 0.5


class Sizing:
    """The sizes of cache for one layout, and sequences of these lengths of which `max_batch` run at once."""

    def __init__(
        self, layout: CacheLayout, lengths: list[int], max_batch: int, device: torch.device, lasts: bool
    ) -> None:
        self.layout, self._max_batch, self._device, self._lasts = layout, max_batch, device, lasts
        self._counts = sorted((math.ceil(length / PAGE) for length in lengths), reverse=True)[:max_batch]
        self._windows = [pages_in_a_window(window.firsts(max(lengths)), PAGE) for window in layout.windows]

    def needed(self, pages: int | None) -> Size:
        """Returns the size at which no request waits for room, but with at most `pages` in a pool."""
        return self._size(min(pages or math.inf, sum(self._counts)), len(self._counts))

    def roomy(self, pages: int | None) -> Size:
        """Returns a size with room to spare, since a new cache needs new graphs."""
        slots = min(self._max_batch, _rounded_up(len(self._counts))) if self.layout.state_bytes else self._max_batch
        return self._size(pages or _rounded_up(sum(self._counts)), slots)

    def affordable(self, size: Size, keeps_pages: bool, groups: list[Group]) -> Size:
        """Cuts a size down to half of the memory, on every rank alike. States may take half of that."""
        budget, state_bytes = _affordable_bytes(self._device, groups), sum(self.layout.state_bytes) * (1 + size.lasts)
        size = size._replace(slots=all_min(max(1, min(size.slots, budget // 2 // max(state_bytes, 1))), groups))
        if keeps_pages:
            return size

        def with_at_most(most: int) -> Size:
            return size._replace(pages=tuple(min(pages, most) for pages in size.pages))

        counts = range(1, max(size.pages, default=0) + 1)
        most = bisect.bisect_right(counts, budget, key=lambda most: self._bytes(with_at_most(most)))
        return with_at_most(all_min(most, groups))

    def _size(self, pages: float, slots: int) -> Size:
        # Beside its window, a request holds the pages of the chunk that it is computing.
        step = math.ceil(step_tokens(self._device) / PAGE)
        is_cut = [window < self._counts[0] for window in self._windows]
        pools = (
            min(pages, slots * (window + 1) + step) if cut else pages for window, cut in zip(self._windows, is_cut)
        )
        return Size(tuple(map(int, pools)), slots, self._lasts)

    def _bytes(self, size: Size) -> int:
        keys = sum(pages * PAGE * self.layout.token_bytes(pool) for pool, pages in enumerate(size.pages))
        return keys + (size.slots + size.checkpoints) * sum(self.layout.state_bytes)


def _rounded_up(count: int) -> int:
    return 1 << count.bit_length()


def _affordable_bytes(device: torch.device, groups: list[Group]) -> int:
    """Returns half of a GPU's free memory, or of a rank's share of the RAM."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        memory = torch.cuda.mem_get_info(device)[0] + unused
    else:
        memory = memory_limit() // math.prod(group.size for group in groups)
    return int(memory * _SHARE_OF_MEMORY)
