"""A DICOM server in a process that, like its workers, has limits on memory and CPU time."""

import resource
import subprocess
import sys
from pathlib import Path

from dicomnode.network.server import DicomServer
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.util.logs import configure_logging, silence_libraries
from tests.network.helpers import InProcessNode

MEMORY_LIMIT_MB = 700
CPU_LIMIT_SECONDS = 30


class ResourceLimitedNode(InProcessNode):
    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, self.config],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        assert self.process.stdout.readline(), self.log.read_text()
        return self

    def stop(self):
        self.process.communicate(timeout=60)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_MB << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_SECONDS,) * 2)
    silence_libraries()
    configure_logging()
    with Node(load_settings(Path(sys.argv[1]))) as node, DicomServer(node):
        print("listening", flush=True)
        sys.stdin.read()
