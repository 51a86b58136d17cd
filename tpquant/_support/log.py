"""The `tpquant` logger, which says what was chosen on a user's behalf: kernels, transports, cores and caches."""

import functools
import logging
import os

logger = logging.getLogger("tpquant")
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO}


@functools.cache
def show_if_asked() -> None:
    """Prints the log if `TPQUANT_LOG` is set. This is for the processes that tpquant starts; others use `logging`."""
    if not (level := os.environ.get("TPQUANT_LOG")):
        return
    if level.lower() not in _LEVELS:
        raise ValueError(f"TPQUANT_LOG must be {' or '.join(_LEVELS)}; got {level!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s[%(process)d] %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(_LEVELS[level.lower()])
