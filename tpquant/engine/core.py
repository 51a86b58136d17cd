"""`Engine`: one model's copy, cache and scheduler, kept in step with the model as it changes."""

import contextlib
import enum
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group
from tpquant.engine import checksums, limits, routes
from tpquant.engine.agreement import all_min, ranks_of
from tpquant.engine.kv_cache import Size
from tpquant.engine.model_copy import ModelCopy
from tpquant.engine.model_runner import ModelRunner
from tpquant.engine.requests import Request
from tpquant.engine.sampling import prompt_name
from tpquant.engine.scheduler import Chunk, Scheduler
from tpquant.engine.sequence_runner import SequenceRunner
from tpquant.engine.sizing import Sizing
from tpquant.engine.turns import turn_at
from tpquant.kernels.functions import PAGE
from tpquant.parallel.state import adapters

_LONGEST_PLANNED = 1 << 17  # tokens, for the size of a cache whose requests are not known yet
_MOST_LOGITS = 1 << 28  # of one prompt, on a route that has no chunks


class _Change(enum.IntEnum):
    """What has happened to a model. The ranks take the lowest."""

    STRUCTURE = enum.auto()
    VALUES = enum.auto()
    NONE = enum.auto()


class Engine:
    """Computes logits for its requests. Every rank makes the same calls, each inside `following`.

    Whenever the cache could be stale, it is emptied, and the requests are computed again from their tokens.

    Args:
        partner: A model that this one drafts for, or that drafts for it. The ranks of both decide everything together.

    Attributes:
        requests: Those that have not been removed, by id, the oldest first.
        is_pure: Whether no rank's model runs a user's code.
        lasts: Whether more requests may come, for which the cache has room and keeps its pages.
        watches: False spares each step a look at the model. Whoever changes it must then call `close`.
    """

    def __init__(
        self,
        model: nn.Module,
        max_batch: int,
        cache_tokens: int | None,
        kv_dtype: torch.dtype | None,
        partner: Any = None,
    ) -> None:
        self.model, self.max_batch, self.cache_tokens, self._kv_dtype = model, max_batch, cache_tokens, kv_dtype
        self._models = [model, partner] if isinstance(partner, nn.Module) else [model]
        self.requests: dict[int, Request] = {}
        self.groups: list[Group] = []
        self.runner: ModelRunner | SequenceRunner | None = None
        self.scheduler: Scheduler | None = None
        self.is_pure = self.lasts = False
        self.watches = True
        self._copy: ModelCopy | None = None
        self._route: routes.Route | None = None
        self._route_key: Any = None
        self._asked: Size | None = None  # the largest so far, of which memory may have allowed less
        self._versions: list[int] = []
        self._checksums: list[Tensor] | None = None  # of the weights that filled the cache

    @property
    def copy(self) -> ModelCopy:
        assert self._copy is not None
        return self._copy

    @contextlib.contextmanager
    def following(self, reads_weights: bool = False) -> Iterator[None]:
        """Catches up with the model, and holds its ranks meanwhile.

        Args:
            reads_weights: Whether to look also for writes that torch does not count.
        """
        change = self._change()
        if change is _Change.STRUCTURE:
            self.groups = sorted({group for model in self._models for group in ranks_of(model)})
        with turn_at(self.groups):
            change = _Change(all_min(change, self.groups))
            if change is _Change.STRUCTURE:
                self._copy_model()
            with _inferring(self.copy.device):
                if reads_weights and self.is_pure and self.watches:
                    sums, self._checksums = self._checksums, checksums.checksums(self.copy.tensors)
                    if not all_min(checksums.are_equal(sums, self._checksums), self.groups):
                        self.scheduler = None
                elif change is not _Change.NONE:
                    self._checksums = None
                if change is not _Change.NONE:
                    self.scheduler, self._versions = None, self.copy.versions()
                try:
                    yield
                finally:
                    if not self.is_pure and self.runner and self.requests:  # what its own code changed is no news
                        self._copy = self.runner.model = self.runner.model.refreshed()
                        self._versions = self._copy.versions()

    def _change(self) -> _Change:
        if self._copy is not None and self.is_pure and not self.watches:
            return _Change.NONE
        # What a user's code depends on cannot be seen, so nothing is kept for it.
        if self._copy is None or not (self.is_pure or self.requests) or not self._copy.is_current():
            return _Change.STRUCTURE
        return _Change.NONE if self._copy.versions() == self._versions else _Change.VALUES

    def _copy_model(self) -> None:
        self.close(keeps_size=True)
        adapters.follow_waiting(self.model)
        with failing_together(*self.groups):
            copy = ModelCopy(self.model, kv_dtype=self._kv_dtype)
            if self._route_key != (key := routes.key_of(copy)):
                self._route, self._route_key = None, key
        if not all_min(self._route is not None, self.groups):
            self._route = None
        self._copy, self.is_pure = copy, bool(all_min(copy.is_pure, self.groups))

    @property
    def route(self) -> routes.Route:
        if self._route is None:
            self._drop_runner()
            self._route, self._asked = routes.choose(self.model, self.groups), None
        return self._route

    def forget(self) -> None:
        """Empties the cache, and keeps its memory and the graphs."""
        self.scheduler = self._checksums = None

    def close(self, keeps_size: bool = False) -> None:
        self._drop_runner()
        self._copy, self._checksums, self._asked = None, None, self._asked if keeps_size else None

    def _drop_runner(self) -> None:
        runner, self.runner, self.scheduler = self.runner, None, None
        if runner is not None:
            runner.close()

    def add(self, requests: list[Request]) -> None:
        """Takes all of these requests, or raises if one can never run."""
        lengths = [request.longest for request in requests]
        longest = f"{prompt_name(lengths.index(max(lengths)), len(lengths))} and its new tokens come to {max(lengths)}"
        if (context := self.copy.context) and max(lengths) > context:
            raise ValueError(f"{longest}, but this model's context is {context}. Lower max_new_tokens")
        if max(lengths) > (most := self.make_room(lengths).most_tokens(max(lengths))):
            raise ValueError(f"{longest}, but the cache holds {most}. Raise cache_tokens")
        scored = max(request.prompt_length * request.sampling.prompt_logprobs for request in requests)
        if not self.route.layout and scored > (most := _MOST_LOGITS // limits.vocabulary(self.copy.language_model)):
            raise ValueError(f"this model scores a prompt in one piece, which may have {most} tokens; got {scored}")
        self.requests |= {request.id: request for request in requests}
        if self.scheduler:
            self.scheduler.add(requests)

    def remove(self, request: Request) -> None:
        if self.requests.pop(request.id, None) and self.scheduler:
            self.scheduler.remove(request)

    def make_room(self, lengths: list[int]) -> ModelRunner | SequenceRunner:
        """Returns a runner with room for the requests and for more of these lengths, reusing the last one if it can."""
        layout, uses_cache = self.route
        if layout is None:
            self.runner = self.runner or SequenceRunner(self.copy, uses_cache)
            return self.runner
        layout = layout._replace(kv_dtype=self.copy.kv_dtype)
        lengths = [*lengths, *(request.longest for request in self.requests.values())]
        if not (self.lasts and self.runner and self._asked and self._asked.lasts):
            planned = [min(self.copy.context or _LONGEST_PLANNED, _LONGEST_PLANNED)] * self.max_batch
            self._fit(Sizing(layout, planned if self.lasts else lengths, self.max_batch, self.copy.device, self.lasts))
        assert isinstance(self.runner, ModelRunner)
        self.runner.widen(max(lengths, default=1), self.scheduler)
        return self.runner

    def _fit(self, sizing: Sizing) -> None:
        pages = math.ceil(self.cache_tokens / PAGE) if self.cache_tokens else None
        if self.runner and self._asked and self._asked.holds(sizing.needed(pages)):
            return
        self._drop_runner()  # first, so that a GPU counts its memory as free
        wanted = sizing.roomy(pages)
        self._asked = wanted.joined(self._asked or wanted)
        size = sizing.affordable(self._asked, pages is not None, self.groups)
        self.runner = ModelRunner(self.copy, self.groups, sizing.layout, size)

    @contextlib.contextmanager
    def step(self) -> Iterator[tuple[list[Chunk], Tensor | None]]:
        """Runs a step, and yields its chunks and their logits. If that or the body raises, the cache is emptied."""
        if self.scheduler is None:
            runner = self.make_room([])
            self.scheduler = runner.scheduler(self._kept_share())
            self.scheduler.add(self.requests.values())
        assert self.runner is not None
        scheduler, self.scheduler = self.scheduler, None
        chunks = scheduler.next_step()
        yield chunks, self.runner.logits(chunks, scheduler.copies) if chunks else None
        self.scheduler = scheduler

    def _kept_share(self) -> float:
        """Returns how much of the cache may hold pages that no request uses. On the CPU, each one takes memory."""
        return 0 if not self.lasts else 1 if self.cache_tokens or self.copy.device.type != "cpu" else 1 / 4


@contextlib.contextmanager
def _inferring(device: torch.device) -> Iterator[None]:
    """Turns off gradients. The cache outlives a call, so it must not be made under inference mode."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), on_device:
        yield
