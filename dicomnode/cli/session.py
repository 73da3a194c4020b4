"""Runs the job queue inside a command, whether or not `serve` is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dicomnode.cli.output import show_progress
from dicomnode.indexing.pipeline import Pipeline
from dicomnode.node import Node
from dicomnode.routing.triggers import create_pipeline
from dicomnode.settings import Settings
from dicomnode.storage.tables import Txn


@contextmanager
def open_indexing_node(settings: Settings) -> Iterator[tuple[Node, Pipeline]]:
    with Node(settings) as node, create_pipeline(node) as pipeline:
        yield node, pipeline


def wait_with_progress(
    node: Node,
    pipeline: Pipeline,
    title: str,
    count_remaining: Callable[[Txn], int],
    *,
    transient: bool = False,
) -> None:
    """Show a progress bar until `count_remaining` returns 0. A `transient` one leaves no output."""
    with show_progress(transient=transient, terminal_only=transient) as progress:
        total = 0

        def is_done() -> bool:
            nonlocal total
            pipeline.raise_startup_error()
            with node.store.read() as txn:
                count = count_remaining(txn)
            total = max(total, count)
            progress(title, total - count, total)
            return not count

        node.store.wait_until(is_done, float("inf"))
