"""Running ONNX networks on ONNX Runtime's CPU provider."""

import os
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrieval.model import SHIPPED_MODEL_DIRECTORY


class Network:
    """An ONNX file with one float32 input and one output. `run` is thread-safe."""

    def __init__(self, path: Path) -> None:
        # ONNX Runtime's official builds send telemetry unless this is set before they initialise.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            path.read_bytes(), options, providers=["CPUExecutionProvider"]
        )
        self._input_name = self._session.get_inputs()[0].name

    def run(self, inputs: ArrayLike) -> NDArray[np.float32]:
        """Return the output for `inputs`, whose first axis is the batch."""
        feed = {self._input_name: np.ascontiguousarray(inputs, dtype=np.float32)}
        return np.asarray(self._session.run(None, feed)[0])


@cache
def load_network(name: str) -> Network:
    """Return the shipped network `retrieval/models/<name>.onnx`, loaded once per process."""
    return Network(SHIPPED_MODEL_DIRECTORY / f"{name}.onnx")
