"""Shows a class's `forward` other attributes than the module has, without changing the module."""

from typing import Any


class Overridden:
    """An object with some attributes replaced."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        self._original, self._attributes = original, attributes

    def __getattr__(self, name: str) -> Any:
        return self._attributes[name] if name in self._attributes else getattr(self._original, name)


def original_of(module: Any) -> Any:
    return module._original if isinstance(module, Overridden) else module
