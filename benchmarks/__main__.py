"""Runs benchmarks, and prints their figures. Run it on a machine that is doing nothing else."""

import argparse
from importlib import import_module

from benchmarks.measurement import print_measurements

DEFAULT_BENCHMARKS = (
    "search",
    "million",
    "million_node",
    "hsm",
    "chest_indexing",
    "prior_search",
    "ingest",
    "query_retrieve",
    "waiting",
    "first_mark",
    "live",
    "backfill",
    "console",
    "sizes",
    "report_import",
    "word_search",
)
OPTIONAL_BENCHMARKS = ("scaling", "grow")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"by default {', '.join(DEFAULT_BENCHMARKS)}; or {', '.join(OPTIONAL_BENCHMARKS)}",
    )
    names = parser.parse_args().names or DEFAULT_BENCHMARKS
    if unknown := set(names) - {*DEFAULT_BENCHMARKS, *OPTIONAL_BENCHMARKS}:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    for name in names:
        module = import_module(f"benchmarks.{name}")
        print(f"\n{name}: {module.__doc__.splitlines()[0]}\n")
        print_measurements(module.run_benchmark())


if __name__ == "__main__":
    main()
