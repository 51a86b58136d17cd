"""Replaces a checkpoint all at once, so that a failed save leaves the earlier one whole and loses no other file."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from tpquant.checkpoint.io.file_names import CONFIG, INDEX
from tpquant.checkpoint.io.paths import is_in_hub_cache
from tpquant.checkpoint.io.weight_files import weight_files

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SET_ASIDE = "before-tpquant"


class Stage(NamedTuple):
    """A save in progress. The body of `staged` fills the folder and the two sets."""

    folder: Path
    target: Path
    removed: set[str]  # the target's files that leave their place
    set_aside: set[str]  # the target's files that are preserved in a folder inside it


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Stage]:
    """Yields a hidden folder, whose files take the place of the earlier checkpoint's if the body succeeds.

    Any other file stays, or is set aside if a new one has its name.
    """
    target = target.expanduser().resolve()
    if is_in_hub_cache(target):
        raise ValueError(f"{target} is in the hub's cache, where it stands for a published commit; save elsewhere")
    target.mkdir(parents=True, exist_ok=True)
    with _locked(target.parent):
        replacing = bool(weight_files(target))
        if replacing and (target.is_mount() or Path.cwd().is_relative_to(target)):
            _cannot_replace(target, "which is a mount point or the working directory")
        folder = target.with_name(f".{target.name}.saving") if replacing else target / ".saving"
        shutil.rmtree(folder, ignore_errors=True)  # what a killed save left
        folder.mkdir()
        try:
            stage = Stage(folder, target, set(), set())
            yield stage
            _refuse_linked_folders(stage)
            in_the_way = {name for name in _contents(folder) if os.path.lexists(target / name)} - stage.removed
            stage.removed.update(in_the_way)
            stage.set_aside.update(in_the_way)
            aside = _set_aside(stage)
            for path in [*folder.rglob("*"), folder]:
                _sync(path)
            _swap_in(stage) if replacing else _move_in(stage)
            _sync(target.parent if replacing else target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    if moved := sorted(stage.set_aside & stage.removed, key=lambda name: (name != CONFIG, "model" not in name, name)):
        warnings.warn(f"this save did not write {', '.join(moved)}; moved to {target / aside}", stacklevel=2)


def _cannot_replace(target: Path, why: str) -> NoReturn:
    raise ValueError(f"cannot safely replace the checkpoint in {target}, {why}; save to a folder inside it")


def _refuse_linked_folders(stage: Stage) -> None:
    for name in stage.removed.union(_contents(stage.folder)):
        parent = (stage.target / name).parent
        if parent.resolve() != parent:
            raise ValueError(f"saving would change files in {parent}, which is a link; remove it, or save elsewhere")


def _set_aside(stage: Stage) -> str:
    """Puts the files to preserve in a new folder of the stage, and returns its name."""
    choices = itertools.chain([_SET_ASIDE], (f"{_SET_ASIDE}-{number}" for number in itertools.count(2)))
    aside = next(name for name in choices if not os.path.lexists(stage.target / name))
    for name in stage.set_aside:
        path, copy = stage.target / name, _with_parents(stage.folder / aside / name)
        if path.is_symlink() and not (path.exists() and path.resolve().is_relative_to(stage.target)):
            copy.symlink_to(path.resolve())  # a relative link would lead elsewhere from there
        elif name in stage.removed:
            _link(path.resolve(), copy, stage.target)
        else:
            shutil.copy2(path, copy)  # an edit of the one that stays must not reach this one
    return aside


def _move_in(stage: Stage) -> None:
    names = _contents(stage.folder)
    aside = [name for name in names if name.startswith(_SET_ASIDE)]
    for name in aside:
        (stage.folder / name).replace(_with_parents(stage.target / name))
    for name in stage.removed:
        (stage.target / name).unlink()
    # Until the file that names the weights is there, no reader takes the folder for a checkpoint.
    for name in sorted({*names} - {*aside}, key=lambda name: (name == INDEX, name.endswith(".safetensors"))):
        (stage.folder / name).replace(_with_parents(stage.target / name))


def _swap_in(stage: Stage) -> None:
    folder, target = stage.folder, stage.target
    for name in set(_contents(target)) - stage.removed:
        _link(target / name, _with_parents(folder / name), target)
    for parent, _, _ in os.walk(target, topdown=False):
        copy = folder / Path(parent).relative_to(target)
        copy.mkdir(parents=True, exist_ok=True)
        shutil.copymode(parent, copy)
    _exchange(folder, target)
    # Another process, such as a logger, may have made a file in the meantime.
    for name in set(_contents(folder)) - stage.removed:
        if not os.path.lexists(target / name):
            (folder / name).rename(_with_parents(target / name))


def _exchange(folder: Path, target: Path) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(folder), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    # This filesystem cannot swap. Between the renames the earlier checkpoint is whole under another name.
    earlier = target.with_name(f"{target.name}.earlier-{os.getpid()}")
    target.rename(earlier)
    folder.rename(target)
    earlier.rename(folder)


def _contents(folder: Path) -> list[str]:
    """Returns the path of everything but folders. One that cannot be read is an error, not an empty one."""
    found = []
    for path in folder.iterdir():
        is_folder = path.is_dir() and not path.is_symlink()
        found += [f"{path.name}/{name}" for name in _contents(path)] if is_folder else [path.name]
    return found


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _link(source: Path, copy: Path, target: Path) -> None:
    try:
        os.link(source, copy, follow_symlinks=False)
    except OSError as error:
        if error.errno == errno.EXDEV:  # removing the earlier folder would empty that volume
            _cannot_replace(target, f"where {source} is mounted from elsewhere")
        shutil.copy2(source, copy, follow_symlinks=False)  # this filesystem has no hard links


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks a folder, so that data-parallel replicas that save to one path take turns."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network filesystems have no locks
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _sync(path: Path) -> None:
    if path.is_symlink():
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
