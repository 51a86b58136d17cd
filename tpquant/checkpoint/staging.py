"""Replaces a checkpoint folder all at once, so that a failed save leaves the earlier checkpoint whole."""

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tpquant.checkpoint.files import INDEX

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. If the body succeeds, its files become `target`'s. Other files stay."""
    target = target.expanduser().resolve()
    target.mkdir(parents=True, exist_ok=True)
    replacing = any(map(_is_weights, target.iterdir()))
    if replacing and (target.is_mount() or Path.cwd().is_relative_to(target)):
        raise ValueError(
            f"cannot safely replace the checkpoint in {target}, a mount point or the working directory; "
            "save to a folder inside it"
        )
    stage = target.with_name(f".{target.name}.saving") if replacing else target / ".saving"
    with _locked(target.parent):
        shutil.rmtree(stage, ignore_errors=True)  # what a killed save left
        stage.mkdir()
        try:
            yield stage
            for path in [*stage.iterdir(), stage]:
                _sync(path)
            _swap_in(stage, target) if replacing else _move_in(stage, target)
            _sync(target.parent if replacing else target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _is_weights(path: Path) -> bool:
    return path.name == INDEX or path.match("model.safetensors") or path.match("model-*-of-*.safetensors")


def _move_in(stage: Path, target: Path) -> None:
    # Until the file that names the weights is there, no reader takes the folder for a checkpoint.
    for path in sorted(stage.iterdir(), key=lambda path: (path.name == INDEX, _is_weights(path))):
        path.replace(target / path.name)


def _swap_in(stage: Path, target: Path) -> None:
    for path in target.iterdir():
        if _is_weights(path) or (stage / path.name).exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, stage / path.name, symlinks=True, copy_function=_link)
        else:
            _link(path, stage / path.name)
    shutil.copymode(target, stage)
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(stage), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    # This filesystem cannot swap. Between the two renames the earlier checkpoint is whole under another name.
    earlier = target.with_name(f"{target.name}.earlier-{os.getpid()}")
    target.rename(earlier)
    stage.rename(target)
    shutil.rmtree(earlier)


def _link(source: str | Path, copy: str | Path) -> None:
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
