"""The shipped networks load lazily, without telemetry."""

import os
import subprocess
import sys

SCRIPT = """
import os, sys
from retrieval.networks import load_network

def check_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

assert "onnxruntime" not in sys.modules
sys.addaudithook(check_import)
assert load_network("outline") is load_network("outline")
"""


def test_telemetry_is_disabled_before_onnx_runtime_is_imported():
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
