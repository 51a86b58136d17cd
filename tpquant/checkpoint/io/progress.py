"""Shows how far loading or saving has come."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from tpquant.comm.group import Group

T = TypeVar("T")


def with_progress(items: list[T], description: str, groups: Iterable[Group]) -> Iterable[T]:
    """Iterates with a progress bar on the first rank, if standard error is a terminal."""
    console = Console(stderr=True)
    hidden = not console.is_terminal or any(group.rank for group in groups)
    return items if hidden else track(items, description, console=console, transient=True)
