import subprocess
import sys

from dicomnode.storage.migrations import open_store
from tests.maintenance.helpers import run_json_command

FAILING_SCRIPT = """
import logging, threading
from dicomnode.util.logs import configure_logging as start_logging

def fail():
    raise KeyError("Doe^Jane")

start_logging()
(thread := threading.Thread(target=fail)).start()
thread.join()
try:
    fail()
except KeyError:
    logging.getLogger("a library").exception("Failed on %s", "1.2\\n3")
"""


def test_unexpected_error_is_logged_as_one_line_without_its_message():
    result = subprocess.run([sys.executable, "-c", FAILING_SCRIPT], capture_output=True, text=True)
    thread, library = result.stderr.splitlines()
    assert "A thread failed: KeyError at" in thread
    assert "Failed on 1.2 3: KeyError at" in library
    assert "Jane" not in result.stderr


def test_the_audit_log_is_searched_by_the_name_of_a_token(tmp_path):
    (config := tmp_path / "dicomnode.toml").touch()
    with open_store(tmp_path / "dicomnode-data") as store:
        for actor in ("web:ann@::1", "web:anne@10.0.0.5", "PACS"):
            store.audit.record(actor, "query")
    for name, actor in {"ann": "web:ann@::1", "10.0.0.5": "web:anne@10.0.0.5"}.items():
        assert [line["who"] for line in run_json_command(config, "audit", "--who", name)] == [actor]
