"""The callback through which every long operation reports its progress."""

from collections.abc import Callable, Iterable, Iterator, Sized

type ProgressCallback = Callable[[str, int, int | None], None]
"""Receives a stage's name, its completed count, and its total if known. It may raise to cancel."""


def ignore_progress(stage: str, done: int, total: int | None) -> None:
    pass


def track_items[T](
    items: Iterable[T], stage: str, progress: ProgressCallback, total: int | None = None
) -> Iterator[T]:
    """Yield `items`, reporting each as done when the next is requested.

    `total` defaults to the length of `items`, if it has one.
    """
    total = len(items) if total is None and isinstance(items, Sized) else total
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
