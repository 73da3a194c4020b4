"""The CPU time of a process tree."""

import psutil


def get_tree_cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of `process` and all its descendants, running or ended."""
    members = process, *process.children(recursive=True)
    return sum(sum(member.cpu_times()[:4]) for member in members)
