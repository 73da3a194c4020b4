"""Sorts parallel slices into phases: acquisition passes that must not be interleaved."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter
from statistics import median_low

from dicomnode.dicom.values import get_float, get_integer, get_string
from dicomnode.imaging import layout
from dicomnode.imaging.frames import SliceFrame, get_image_type
from dicomnode.util.grouping import cluster_by, group_by

_DEPTH_TOLERANCE_MM = 0.02
_MIN_PHASE_SLICES = 3  # fewer duplicates than this are images sent twice, not a phase
_MAX_CANDIDATE_PHASES = 8  # phases that a slab may continue

# Attributes that distinguish passes, where present. The last may also change within a pass.
_PASS_NUMBER_KEYWORDS = (
    "TemporalPositionIndex",
    "TemporalPositionIdentifier",
    "NominalPercentageOfCardiacPhase",
    "NominalPercentageOfRespiratoryPhase",
    "StackID",
    "AcquisitionNumber",
)
_PASS_TEXT_KEYWORDS = ("ConvolutionKernel", "ContrastBolusAgent", "SeriesDescription")
_TIMES = ("FrameAcquisitionDateTime", "AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime")
_COUNTER_KEYWORDS = ("TriggerTime", "InstanceNumber", "ContentTime")

type Phase = list[PhaseSlice]
type _PassKey = tuple[tuple[str, ...], tuple[float, ...], tuple[str, ...]]


@dataclass(eq=False)
class PhaseSlice:
    """A frame, the index of its depth among the series' distinct depths, and its duplicates."""

    frame: SliceFrame
    level: int
    pass_key: _PassKey  # equal within one acquisition and reconstruction
    times: tuple[str, ...]
    counters: tuple[float, ...]  # after the times, these give the order in which images were made
    duplicates: list[SliceFrame] = field(default_factory=list)

    def add_duplicate(self, other: PhaseSlice) -> None:
        self.duplicates += [other.frame, *other.duplicates]


def split_phases(frames: list[SliceFrame], orientation: tuple[float, ...]) -> list[Phase]:
    """Return each phase's slices in order of depth, the earliest phase first."""
    nx, ny, nz = layout.compute_normal(orientation).tolist()

    def compute_depth(frame: SliceFrame) -> float:
        x, y, z = frame.position
        return float(x * nx + y * ny + z * nz)

    levels = cluster_by(frames, compute_depth, _DEPTH_TOLERANCE_MM)
    items = [
        _read_phase_slice(frame, level)
        for level, group in enumerate(levels)
        for frame in sorted(group, key=lambda f: (f.image.sop_instance_uid, f.image.frame or 0))
    ]
    get_identity = attrgetter("level", "pass_key", "times", "counters")
    slices = _merge_duplicates(group_by(items, get_identity))
    runs = sorted(group_by(slices, lambda item: item.pass_key), key=lambda run: run[0].pass_key)
    slabs = [slab for run in runs for slab in _split_passes(run)]
    # Slabs that only follow one another are one pass; two extra runs allow for a few slices
    # that were scanned again. Slabs that alternate are phases, a little offset.
    slab_indices = {item: index for index, slab in enumerate(slabs) for item in slab}
    run_count = sum(1 for _ in groupby(slices, slab_indices.get))
    depths = [compute_depth(level_frames[0]) for level_frames in levels]
    is_one_pass = run_count <= len(slabs) + 2 or _others_fill_gaps(max(slabs, key=len), depths)
    return [slices] if len(slices) == len(levels) and is_one_pass else _join_slabs(slabs)


def _others_fill_gaps(slab: list[PhaseSlice], depths: list[float]) -> bool:
    """Return whether the slices outside `slab` keep its step, as ones with deviant headers do."""
    steps = [depths[b.level] - depths[a.level] for a, b in pairwise(slab)]
    return bool(steps) and min(b - a for a, b in pairwise(depths)) > 0.75 * median_low(steps)


def _read_phase_slice(frame: SliceFrame, level: int) -> PhaseSlice:
    header = frame.header
    image_type, time_slice = get_image_type(header), 0
    if {"DYNAMIC", "GATED"}.intersection(image_type):
        index, count = (get_integer(header, key) for key in ("ImageIndex", "NumberOfSlices"))
        time_slice = (index - 1) // count if index and count else 0
    numbers = (get_float(header, keyword) or 0.0 for keyword in _PASS_NUMBER_KEYWORDS)
    strings = (get_string(header, keyword) for keyword in _PASS_TEXT_KEYWORDS)
    pass_key = image_type, (time_slice, *numbers), tuple(strings)
    times = tuple(get_string(header, keyword) for keyword in _TIMES)
    counters = (get_float(header, keyword) or 0.0 for keyword in _COUNTER_KEYWORDS)
    return PhaseSlice(frame, level, pass_key, times, (*counters, frame.image.frame or 0))


def _merge_duplicates(groups: Iterable[list[PhaseSlice]]) -> list[PhaseSlice]:
    """Return the first slice of each group, with the others as its duplicates."""
    merged = []
    for first, *others in groups:
        for other in others:
            first.add_duplicate(other)
        merged.append(first)
    return merged


def _split_passes(run: list[PhaseSlice]) -> list[list[PhaseSlice]]:
    """Split slices with one pass key so that no level occurs twice in a pass."""
    in_order = sorted(run, key=lambda item: (item.times, item.counters))
    by_level = group_by(in_order, lambda item: item.level)
    pass_count = max(map(len, by_level))
    passes = _split_sweeps(in_order)
    if pass_count == 1 and not _are_separate_scans(passes):
        return [run]
    if pass_count > 1 and len(passes) != pass_count:  # no sweeps: the table stopped at each level
        passes = [[stack[k] for stack in by_level if k < len(stack)] for k in range(pass_count)]
    longest = {item.level: item for item in max(passes, key=len)}
    phases = []
    for scan_pass in passes:
        is_scattered = not _has_neighbours(scan_pass) and len(scan_pass) < len(longest)
        if is_scattered and all(item.level in longest for item in scan_pass):
            for item in scan_pass:
                longest[item.level].add_duplicate(item)
        else:
            phases.append(sorted(scan_pass, key=lambda item: item.level))
    return phases


def _are_separate_scans(sweeps: list[list[PhaseSlice]]) -> bool:
    """Distinguish passes at different times from one pass with irregular image numbers."""
    times = [{item.times for item in sweep} for sweep in sweeps]
    are_distinct = sum(map(len, times)) == len(set().union(*times))
    return are_distinct and min(map(len, sweeps)) > _MIN_PHASE_SLICES


def _has_neighbours(slices: list[PhaseSlice]) -> bool:
    levels = sorted(item.level for item in slices)
    span = _MIN_PHASE_SLICES - 1
    return any(b - a <= 2 * span for a, b in zip(levels, levels[span:], strict=False))


def _split_sweeps(in_order: list[PhaseSlice]) -> list[list[PhaseSlice]]:
    """Split wherever the table stops or reverses."""
    sweeps = [[in_order[0]]]
    for previous, item in pairwise(in_order):
        move, travel = item.level - previous.level, previous.level - sweeps[-1][0].level
        if move == 0 or move * travel < 0:
            # A slice that the table jumped to and reversed at starts the next sweep.
            has_jumped = move and abs(previous.level - sweeps[-1][-2].level) > abs(move)
            sweeps.append([sweeps[-1].pop()] if has_jumped else [])
        sweeps[-1].append(item)
    return sweeps


def _join_slabs(slabs: list[list[PhaseSlice]]) -> list[list[PhaseSlice]]:
    """Add each slab to the nearest phase that it continues. Two slabs may share an end slice."""
    phases: list[list[PhaseSlice]] = []
    for slab in slabs:
        min_gap, recent = 0 if len(slab) > 1 else 1, reversed(phases[-_MAX_CANDIDATE_PHASES:])
        candidates = [phase for phase in recent if _compute_level_gap(phase, slab) >= min_gap]
        if not candidates:
            phases.append(slab)
            continue
        phase = min(candidates, key=lambda p: _compute_level_gap(p, slab))
        combined = sorted(phase + slab, key=lambda item: item.level)
        phase[:] = _merge_duplicates(group_by(combined, lambda item: item.level))
    return phases


def _compute_level_gap(a: list[PhaseSlice], b: list[PhaseSlice]) -> int:
    return max(a[0].level - b[-1].level, b[0].level - a[-1].level)
