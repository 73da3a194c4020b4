import os
import subprocess

import pytest
from hypothesis import HealthCheck, settings
from pynetdicom.dimse import DIMSEServiceProvider

from dicomnode.util.imports import defer_garbage_collection
from tests import fork_server
from tests.local_node import start_local_node

pytest.register_assert_rewrite("tests.running_node", "tests.system.fault_injection")

defer_garbage_collection()

# Workers lower their priority, so concurrent tests would starve the one that waits for them.
# Niceness is inherited and 19 is its maximum, so this gives all processes the same priority.
os.nice(19)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def prevent_pynetdicom_reactor_race():
    """Keep a stock pynetdicom client from losing a response that arrives quickly.

    `send_*` pauses the reactor thread, but can read a stale `_is_paused` from the previous request.
    The reactor then takes the response off the queue, and the request times out.
    """
    get_message = DIMSEServiceProvider.get_msg

    def get_message_unless_paused(provider, block=False):
        if not block and not provider.assoc._reactor_checkpoint.is_set():
            return None, None
        return get_message(provider, block)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DIMSEServiceProvider, "get_msg", get_message_unless_paused)
        yield


@pytest.fixture(autouse=True, scope="session")
def forked_processes():
    with fork_server.fork_entry_modules():
        yield


@pytest.fixture(autouse=True)
def restore_hash_seed():
    """Dask sets PYTHONHASHSEED, with which no later command could be forked."""
    was_set = "PYTHONHASHSEED" in os.environ
    yield
    if not was_set:
        os.environ.pop("PYTHONHASHSEED", None)


@pytest.fixture(scope="module")
def new_interpreters():
    """Start a module's commands and workers as in production, without the fork server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "Popen", fork_server.Popen)
        yield


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """One indexing node for a module's tests, each of which stores its own studies."""
    with start_local_node(tmp_path_factory.mktemp("node")) as running_node:
        yield running_node


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no process is left to run one alone at the end."""
    slow_prefixes = ("tests/web/test_ohif", "tests/web/", "tests/system/", "tests/maintenance/", "")
    items.sort(key=lambda item: [*map(item.nodeid.startswith, slow_prefixes)].index(True))
