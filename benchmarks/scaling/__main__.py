"""Runs the parts of the scaling benchmark that the arguments name."""

import argparse

from benchmarks.measurement import print_measurements
from benchmarks.scaling import PARTS, run_benchmark

parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
parser.add_argument("parts", nargs="+", choices=PARTS)
print_measurements(run_benchmark(parser.parse_args().parts))
