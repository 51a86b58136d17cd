"""Has threads take turns at a `Generator`, and at the ranks that it talks to."""

import contextlib
import threading
from collections.abc import Iterator

from tpquant.comm.group import Group

_GROUP_LOCKS: "dict[str, threading.RLock]" = {}


class Turns:
    """A lock that raises, where a thread would wait for itself."""

    def __init__(self) -> None:
        self._lock, self._is_taken = threading.RLock(), False

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._lock:
            if self._is_taken:
                raise RuntimeError("this Generator is in the middle of a call; a hook needs one of its own")
            try:
                self._is_taken = True
                yield
            finally:
                self._is_taken = False


@contextlib.contextmanager
def turn_at(groups: list[Group]) -> Iterator[None]:
    """The collectives of two threads on one group would mix."""
    with contextlib.ExitStack() as locks:
        for name in sorted(group.name for group in groups):
            locks.enter_context(_GROUP_LOCKS.setdefault(name, threading.RLock()))
        yield
