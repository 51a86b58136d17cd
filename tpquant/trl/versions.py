"""The releases of TRL that the trainer fits. It overrides private methods, which change from one to the next."""

from importlib import metadata

SUPPORTED = ("1.20",)


def check_trl() -> None:
    remedy = "Run: pip install 'tpquant[trl]'"
    try:
        version = metadata.version("trl")
    except metadata.PackageNotFoundError:
        raise ImportError(f"tpquant.trl needs TRL. {remedy}") from None
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        raise ImportError(f"tpquant.trl works with TRL {', '.join(SUPPORTED)}, but {version} is installed. {remedy}")
