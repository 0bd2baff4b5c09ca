"""Pipelining of the stages that read finite input."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, repeat, takewhile

import polars as pl


def prefetch_items[Item](items: Iterable[Item]) -> Generator[Item]:
    """Yield `items`, and with several cores compute the next one in a thread meanwhile.

    Closing the result waits for the current item, so only the first may block or take long. It is
    computed in the caller's thread, where Ctrl-C interrupts it.
    """
    if pl.thread_pool_size() == 1:
        yield from items
        return
    iterator = iter(items)
    with ThreadPoolExecutor(1) as executor:
        results = chain(
            iter([_take_item(iterator)]),  # Unlike a list, it releases the item after use.
            # A larger buffer costs memory, and is no faster.
            executor.map(_take_item, repeat(iterator), buffersize=1),
        )
        for (item,) in takewhile(bool, results):
            yield item


def _take_item[Item](items: Iterator[Item]) -> list[Item]:
    return list(islice(items, 1))
