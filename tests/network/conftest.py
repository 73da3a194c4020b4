from contextlib import ExitStack
from itertools import count

import pytest

from tests.network.helpers import InProcessNode


@pytest.fixture
def start_node(tmp_path):
    """Start nodes with the arguments of `RunningNode`, and stop them after the test."""
    numbers = count()
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            InProcessNode(tmp_path / f"node{next(numbers)}", **options)
        )


@pytest.fixture
def node(start_node):
    return start_node()
