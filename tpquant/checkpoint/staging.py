"""Replaces a checkpoint all at once, so that a failed save leaves the earlier one whole and loses no other file."""

import contextlib
import ctypes
import fcntl
import filecmp
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tpquant.checkpoint import ownership
from tpquant.checkpoint.files import INDEX
from tpquant.checkpoint.model_files import CONFIG

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SET_ASIDE = "before-tpquant"


class Stage(NamedTuple):
    folder: Path  # empty, to write in
    target: Path
    owned: set[str]  # the target's files that go

    def has_users_file(self, name: str) -> bool:
        return name not in self.owned and os.path.lexists(self.target / name)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Stage]:
    """If the body succeeds, its files take the place of the earlier checkpoint's.

    Any other file stays. One that is in the way, such as another library's weights, moves to a folder inside.
    """
    target = target.expanduser().resolve()
    target.mkdir(parents=True, exist_ok=True)
    with _locked(target.parent):
        replacing = bool(ownership.weight_files(target))
        if replacing and (target.is_mount() or Path.cwd().is_relative_to(target)):
            raise ValueError(
                f"cannot safely replace the checkpoint in {target}, a mount point or the working directory; "
                "save to a folder inside it"
            )
        folder = target.with_name(f".{target.name}.saving") if replacing else target / ".saving"
        shutil.rmtree(folder, ignore_errors=True)  # what a killed save left
        folder.mkdir()
        try:
            stage = Stage(folder, target, ownership.owned_files(target))
            yield stage
            for path in [*folder.rglob("*"), folder]:
                _sync(path)
            _swap_in(stage) if replacing else _move_in(stage)
            _sync(target.parent if replacing else target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _written(stage: Stage) -> list[str]:
    return [path.relative_to(stage.folder).as_posix() for path in stage.folder.rglob("*") if path.is_file()]


def _in_the_way(stage: Stage) -> tuple[list[str], str]:
    """The user's files that must move, and the name of a new folder for them."""
    weights = ownership.weight_files(stage.target) - stage.owned
    clashing = {
        name
        for name in filter(stage.has_users_file, _written(stage))
        if not ((stage.target / name).is_file() and filecmp.cmp(stage.target / name, stage.folder / name, False))
    }
    # Weights keep their config, so that they still open.
    names = sorted(weights | clashing | ({CONFIG} if weights and stage.has_users_file(CONFIG) else set()))
    choices = itertools.chain([_SET_ASIDE], (f"{_SET_ASIDE}-{number}" for number in itertools.count(2)))
    aside = next(name for name in choices if not os.path.lexists(stage.target / name))
    if names:
        warnings.warn(f"tpquant did not write {', '.join(names)}; moved to {stage.target / aside}", stacklevel=2)
    return names, aside


def _move_in(stage: Stage) -> None:
    moved, aside = _in_the_way(stage)
    for name in moved:
        _with_parents(stage.target / aside / name)
        (stage.target / name).rename(stage.target / aside / name)
    # Until the file that names the weights is there, no reader takes the folder for a checkpoint.
    for name in sorted(_written(stage), key=lambda name: (name == INDEX, name.endswith(".safetensors"))):
        (stage.folder / name).replace(_with_parents(stage.target / name))


def _swap_in(stage: Stage) -> None:
    folder, target, _ = stage
    moved, aside = _in_the_way(stage)
    for parent, folders, names in os.walk(target):
        for path in (Path(parent, name) for name in folders + names):
            name = path.relative_to(target).as_posix()
            copy = folder / aside / name if name in moved else folder / name
            if path.is_dir() and not path.is_symlink():
                _with_parents(copy).mkdir(exist_ok=True)
                shutil.copymode(path, copy)
            elif name not in stage.owned and not os.path.lexists(copy):
                _link(path, _with_parents(copy))
    shutil.copymode(target, folder)
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(folder), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    # This filesystem cannot swap. Between the two renames the earlier checkpoint is whole under another name.
    earlier = target.with_name(f"{target.name}.earlier-{os.getpid()}")
    target.rename(earlier)
    folder.rename(target)
    shutil.rmtree(earlier)


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _link(source: Path, copy: Path) -> None:
    try:
        os.link(source, copy, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, copy, follow_symlinks=False)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Data-parallel replicas may all save to one path. They take turns."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network filesystems have no locks
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
