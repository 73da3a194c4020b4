"""Threads that import one package at the same time can deadlock, so the main thread goes first."""

import re

from tests.local_node import create_marked_study
from tests.running_node import RunningNode

LOG_THREAD_IMPORTS = """
import sys, threading
from dicomnode.cli.main import main

class ImportLogger:
    def find_spec(self, name, path, target=None):
        if threading.current_thread() is not threading.main_thread():
            sys.stderr.write(f"imported in a thread: {name}\\n")

sys.meta_path.insert(0, ImportLogger())
main()
"""


class ImportLoggingNode(RunningNode):
    program = ("-c", LOG_THREAD_IMPORTS)


def test_only_the_main_thread_imports_the_shared_packages(tmp_path):
    study, images, report, _ = create_marked_study("a")
    _, other_images, other_report, _ = create_marked_study("b", 2)
    with ImportLoggingNode(tmp_path) as node:
        node.send([*images, report, *other_images, other_report])
        node.wait_until_idle()
        assert len(node.find_similar(study.uid)[0]) == 1
    imported = set(re.findall(r"imported in a thread: (\S+)", node.log.read_text()))
    assert "fastapi" in imported  # by the web server's thread alone
    shared = {"anyio", "numba", "numpy", "scipy", "retrieval.index"}
    assert not imported & shared
    assert not [name for name in imported if re.fullmatch(r"scipy\.[a-z]\w*", name)]
