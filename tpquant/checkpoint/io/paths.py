"""Checks on paths: what they are, and where their links lead."""

from pathlib import Path


def check_is_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which does not exist")
    if not path.is_file():  # reading a pipe could wait for ever
        raise FileNotFoundError(f"{path} is not a regular file" if path.exists() else f"there is no file {path}")


def check_inside(folder: Path, name: str, named_by: Path) -> None:
    """Raises if a file's name leads out of the folder."""
    file = folder / str(name)
    # In the hub's cache, a snapshot's files are links into the cache's own store.
    home = folder.resolve()
    repositories = [parent.parent for parent in home.parents if parent.name == "snapshots"]
    roots = [home, *(store / "blobs" for repository in repositories for store in (repository, repository.parent))]
    if (
        Path(str(name)).is_absolute()
        or ".." in file.parts[len(folder.parts) :]
        or not any(map(file.resolve().is_relative_to, roots))
    ):
        raise ValueError(f"{named_by} names {name!r}, which is outside its folder")


def is_in_hub_cache(path: Path) -> bool:
    return any(part.startswith("models--") and "snapshots" in path.parts for part in path.parts)


def holds_weights_of(folder: Path, source: Path) -> bool:
    """Whether the folder is `source` by any name, or holds weights that `source` links to."""
    homes = {source, *(file.resolve().parent for file in source.glob("*.safetensors"))}
    return folder.is_dir() and any(home.is_dir() and home.samefile(folder) for home in homes)
