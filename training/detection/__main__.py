"""Train the detector's networks, on a GPU if there is one, and write them as ONNX.

It takes about 30 CPU-minutes. Afterwards, put the new hash in `DETECTOR_VERSION`, and check the two
threshold logits in `retrieval/detection/detector.py`.
"""

import math
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import torch

from retrieval.model import SHIPPED_MODEL_DIRECTORY
from training.detection.dataset import TEST_FOLD, load_sources
from training.detection.fitting import DESIGNS, export_detection_network, fit_design
from training.detection.network import DetectionNetwork


def main() -> None:
    parser = ArgumentParser("python -m training.detection", description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--output-directory", type=Path, default=SHIPPED_MODEL_DIRECTORY)
    parser.add_argument("--step-factor", type=float, default=1, help="lengthens each schedule")
    parser.add_argument("--max-seconds", type=float, default=math.inf, help="for each network")
    parser.add_argument("--test-folds", type=int, nargs="*", default=[TEST_FOLD], help="left out")
    arguments = parser.parse_args()
    sources = load_sources(arguments.data_directory, set(range(5)) - set(arguments.test_folds))
    torch.manual_seed(0)
    network = DetectionNetwork()
    for design in DESIGNS:
        scaled = replace(design, step_count=round(arguments.step_factor * design.step_count))
        fit_design(network, scaled, sources, arguments.max_seconds)
        path = arguments.output_directory / f"{design.stage.network_name}.onnx"
        export_detection_network(network, path)


if __name__ == "__main__":
    main()
