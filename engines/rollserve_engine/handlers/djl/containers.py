"""The two containers that DJL's `Input` and `Output` are made of."""

from typing import Any


class PairList:
    """An ordered multimap. Keys may repeat, or be None."""

    def __init__(
        self,
        keys: list[Any] | None = None,
        values: list[Any] | None = None,
        pair_list: list[tuple[Any, Any]] | None = None,
        pair_map: dict[Any, Any] | None = None,
    ) -> None:
        pairs = [*zip(keys or (), values or (), strict=True), *(pair_list or ()), *(pair_map or {}).items()]
        self.keys: list[Any] = [key for key, _ in pairs]
        self.values: list[Any] = [value for _, value in pairs]

    def add(
        self, key: Any = None, value: Any = None, index: int | None = None, pair: tuple[Any, Any] | None = None
    ) -> None:
        key, value = pair or (key, value)
        if value is not None:
            place = len(self.keys) if index is None else index
            self.keys.insert(place, key)
            self.values.insert(place, value)

    def get(self, key: Any) -> Any:
        return self.values[self.keys.index(key)] if key in self.keys else None

    def key_at(self, index: int) -> Any:
        return self.keys[index]

    def value_at(self, index: int) -> Any:
        return self.values[index]

    def get_keys(self) -> list[Any]:
        return self.keys

    def get_values(self) -> list[Any]:
        return self.values

    def size(self) -> int:
        return len(self.keys)

    def is_empty(self) -> bool:
        return not self.keys


def matching_key(table: dict[str, Any], key: Any) -> Any:
    """The table's key that equals this one but for letter case; else the key itself."""
    if not isinstance(key, str) or dict.__contains__(table, key):
        return key
    return next((name for name in table if isinstance(name, str) and name.lower() == key.lower()), key)


class Properties(dict[str, Any]):
    """A case-insensitive dict, since ASGI gives header names in lower case."""

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(matching_key(self, key))

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(matching_key(self, key), value)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(matching_key(self, key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(matching_key(self, key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(matching_key(self, key), default)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(matching_key(self, key), *default)

    def copy(self) -> "Properties":
        return Properties(self)
