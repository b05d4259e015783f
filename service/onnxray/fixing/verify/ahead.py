"""Work on a thread of its own, ahead of the caller who needs it."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

_Item = TypeVar("_Item")


class Ahead(Generic[_Item]):
    """An iterator's items, which can be read any number of times, and each as soon as the thread has made it.

    Reading raises what the iterator raised. No item may be None.
    """

    def __init__(self, items: Iterator[_Item], thread: ThreadPoolExecutor) -> None:
        self._items = items
        self._thread = thread
        self._first = thread.submit(self._make_next)

    def __iter__(self) -> Iterator[_Item]:
        pending = self._first
        while link := pending.result():
            yield link.item
            pending = link.rest

    def _make_next(self) -> "_Link[_Item] | None":
        item = next(self._items, None)
        return None if item is None else _Link(item, self._thread.submit(self._make_next))


class _Link(NamedTuple, Generic[_Item]):
    item: _Item
    rest: "Future[_Link[_Item] | None]"
