"""A bounded mapping for the state of protocol parsers."""

from collections import OrderedDict

MAX_CACHE_SIZE = 1 << 14


class LruCache[Key, Value]:
    """A mapping of at most `MAX_CACHE_SIZE` items, which evicts the least recently used."""

    def __init__(self) -> None:
        self._items: OrderedDict[Key, Value] = OrderedDict()

    def __setitem__(self, key: Key, value: Value) -> None:
        self._items[key] = value
        self._items.move_to_end(key)
        if len(self._items) > MAX_CACHE_SIZE:
            self._items.popitem(last=False)

    def get(self, key: Key) -> Value | None:
        if key in self._items:
            self._items.move_to_end(key)
        return self._items.get(key)

    def pop(self, key: Key) -> Value | None:
        return self._items.pop(key, None)
