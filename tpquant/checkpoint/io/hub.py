"""A model's folder, or one commit of a repository on the Hugging Face hub.

transformers fetches each file, by name, into its own cache. So a mirror that lists nothing will do, and so will the
cache alone.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tpquant.checkpoint.io.file_names import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, exchange


@dataclasses.dataclass(frozen=True)
class HubOptions:
    """The hub arguments, as `from_pretrained` takes them."""

    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = dataclasses.field(default=None, repr=False)
    cache_dir: str | os.PathLike | None = None
    local_files_only: bool = False

    @property
    def access(self) -> dict[str, Any]:
        """The arguments that hold for any repository."""
        cache_dir = self.cache_dir and os.path.expanduser(self.cache_dir)
        return {"token": self.token, "cache_dir": cache_dir, "local_files_only": self.local_files_only}


@dataclasses.dataclass(frozen=True)
class Repository:
    """Where a model's files are. `open_repository` makes one."""

    root: Path  # the user's folder or weights file, or a commit's folder in the hub's cache
    options: HubOptions
    hub_id: str | None = None
    asks_by_branch: bool = False  # a mirror that cannot name a branch's commit may not know commits at all

    def __str__(self) -> str:
        return str(Path(self.hub_id or self.root, self.options.subfolder))

    @property
    def folder(self) -> Path:
        return self.root / self.options.subfolder

    @property
    def commit(self) -> str | None:
        return self.hub_id and self.root.name

    @property
    def top(self) -> "Repository":
        """This repository without the subfolder."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, subfolder=""))

    def file(self, name: str) -> Path | None:
        """Returns the path of a file, downloaded if need be, or None if there is none to be had."""
        path = self.folder / name
        if self.hub_id and self.asks_by_branch and not path.exists():
            _fetch(self.hub_id, name, self.options.revision, self.options)  # lands elsewhere if the branch has moved
        if self.hub_id and not path.exists():
            with contextlib.suppress(*[FileNotFoundError] * self.asks_by_branch):
                _fetch(self.hub_id, name, self.commit, self.options)
        return path if os.path.lexists(path) else None

    def missing(self, name: str, message: str) -> OSError:
        """Returns the error for a file that is needed: the hub's reason not to give it, or else `message`."""
        return (self.hub_id and _refusal(self.hub_id, name, self.commit, self.options)) or FileNotFoundError(message)

    @functools.cached_property
    def is_hub_reachable(self) -> bool:
        """Whether the hub serves this repository now. If not, each download would retry for half a minute."""
        if not self.hub_id or _is_offline(self.options):
            return False
        revision = self.options.revision if self.asks_by_branch else self.commit
        return _refusal(self.hub_id, CONFIG, revision, self.options) is None


def open_repository(where: str | os.PathLike, options: HubOptions, *, needs_config: bool = True) -> Repository:
    """Finds a folder, or fixes the commit of a hub id. Without `needs_config`, weights alone will do."""
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"expected a model's folder or hub id; got {type(where).__name__}")
    path, name = Path(where).expanduser(), os.fspath(where)
    if not name:
        raise ValueError("expected a model's folder or hub id; got an empty string")
    if path.is_dir() or (path.is_file() and not needs_config):
        if not (path / options.subfolder).exists():
            raise FileNotFoundError(f"{name} has no subfolder {options.subfolder!r}")
        return Repository(path.absolute(), options)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file; pass the folder that holds the model")
    if not isinstance(where, str) or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no folder {name}")
    if name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}. For a folder within a hub repository, pass subfolder=")
    return _open_on_hub(
        name,
        options,
        [ADAPTER_CONFIG, CONFIG, *[WEIGHTS, INDEX] * (not needs_config)],
    )


def at_one_commit(opening: Callable[[], Repository], groups: Sequence[Group]) -> Repository:
    """Opens a repository on every rank, at the first rank's commit, since a branch can move between two requests."""
    with failing_together(*groups):
        repository = opening()
    for group in groups:
        hub_id, commit = exchange((repository.hub_id, repository.commit), group)[0]
        if hub_id and hub_id == repository.hub_id and commit != repository.commit:
            repository = dataclasses.replace(repository, root=repository.root.with_name(commit), asks_by_branch=False)
    return repository


def _open_on_hub(hub_id: str, options: HubOptions, names: list[str]) -> Repository:
    """Opens a hub repository at the commit of the first of these files that exists."""
    from huggingface_hub import ResolvedRevision
    from transformers.utils.hub import resolve_revision

    revision = resolve_revision(hub_id, options.revision, **options.access)
    for name in names:
        if path := _fetch(hub_id, name, revision, options):
            root = path.parents[len(Path(options.subfolder, name).parts) - 1]
            return Repository(root, options, hub_id, asks_by_branch=not isinstance(revision, ResolvedRevision))
    raise _refusal(hub_id, CONFIG, revision, options) or FileNotFoundError(
        f"{hub_id!r} is neither a folder nor a model: the hub has no {Path(options.subfolder, CONFIG)} under that id. "
        "Check the spelling, and the revision and subfolder if any"
    )


def _fetch(hub_id: str, name: str, revision: str | None, options: HubOptions) -> Path | None:
    from huggingface_hub.utils import tqdm
    from transformers.utils import cached_file

    class LateBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "leave": False})  # none for a small file

    try:
        path = cached_file(
            hub_id,
            name,
            revision=revision,
            subfolder=options.subfolder,
            tqdm_class=LateBar,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_gated_repo=False,
            **options.access,
        )
    except Exception as error:
        raise _explained(error.__cause__ or error, hub_id, name, revision) from error
    return Path(path) if path else None


def _is_offline(options: HubOptions) -> bool:
    from huggingface_hub import is_offline_mode

    return options.local_files_only or is_offline_mode()


def _refusal(hub_id: str, name: str, revision: str | None, options: HubOptions) -> OSError | None:
    """Returns why the hub does not give a file. None if it does, or if it just has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if _is_offline(options):
        return FileNotFoundError(
            f"{hub_id!r} is not a folder, and the cache lacks its {name}. To download it, go without "
            "local_files_only and HF_HUB_OFFLINE"
        )
    try:
        url = hf_hub_url(hub_id, name, subfolder=options.subfolder, revision=revision)
        get_hf_file_metadata(url, token=options.token)
    except Exception as error:
        explained = _explained(error, hub_id, name, revision)
        is_absent = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
        return None if is_absent and type(explained) is OSError else explained
    return None


def _explained(error: BaseException, hub_id: str, name: str, revision: str | None) -> OSError:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx

    log_in = "log in with `hf auth login`, set HF_TOKEN, or pass token="
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{hub_id} is gated. Ask for access on its page on the hub, and then {log_in}")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return FileNotFoundError(
            f"{hub_id!r} is neither a folder nor a model on the hub. Check the spelling. If it is private, {log_in}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(f"{hub_id} has no branch, tag or commit {str(revision or 'main')!r}")
    if isinstance(error, httpx.TransportError):
        return ConnectionError(
            f"{hub_id!r} is not a folder, the cache lacks its {name}, and {constants.ENDPOINT} does not answer "
            f"({reason}). Check the name and the connection"
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return PermissionError(
            f"{hub_id!r} is not a folder, and {constants.ENDPOINT} refuses to give its {name}. Check the spelling. "
            f"If it is private, {log_in}"
        )
    return OSError(f"could not download {name} of {hub_id}: {reason}")
