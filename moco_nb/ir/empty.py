"""The empty mapping that is the default of attributes and other fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn


class _Empty(dict[str, Any]):
    """An empty mapping that stays empty. Unlike a MappingProxyType, it can be pickled."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("This mapping is shared, and cannot be changed.")

    __setitem__ = __ior__ = setdefault = update = _refuse

    def __reduce__(self) -> str:
        return "EMPTY"


EMPTY: Mapping[Any, Any] = _Empty()
