"""Assembles the headers of one series into stacks, with diagnostics on the skipped images."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from pydicom import Dataset

from dicomnode.dicom.values import get_first_item, get_float, get_string, get_strings
from dicomnode.imaging import frames, layout, suv
from dicomnode.imaging.frames import SkippedImage, SliceFrame, get_image_type
from dicomnode.imaging.model import Diagnostic, SeriesAssembly, Slice, Stack
from dicomnode.imaging.phases import Phase, split_phases
from dicomnode.imaging.tracers import identify_tracer
from dicomnode.util.grouping import cluster_by, group_by
from retrieval.errors import InputError

type _Rescales = dict[SliceFrame, tuple[float, float]]

_GEOMETRY_TOLERANCE = 2e-3  # in direction cosines, and in mm of pixel spacing
_MAX_THICKNESS_MM = 20.0
# RescaleType of a CT in HU. Converters write US, "unspecified", for it.
_HOUNSFIELD = re.compile(r"|HU|US|HOUNSFIELD.*", re.IGNORECASE)
# Multi-energy image types whose values are not the patient's HU, whatever RescaleType says: value
# 4 of ImageType (PS3.3 C.8.2.1.1.1), or value 5 of ImageType and FrameType in an Enhanced CT.
_SPECTRAL_MAP_TYPES = {
    *("MAT_SPECIFIC", "MAT_REMOVED", "MAT_FRACTIONAL", "MAT_MODIFIED", "MAT_VALUE_BASED"),
    *("EFF_ATOMIC_NUM", "ELECTRON_DENSITY"),
}
_MATERIAL_MAP = re.compile(r"(?<![A-Z])(IODINE|VNC|Z_?EFF|GSI MD)(?![A-Z])")


def assemble_series(headers: Sequence[Dataset]) -> SeriesAssembly:
    """Return the stacks of one series, from its `headers` in any order.

    Needs no pixels, and never raises on the content of a header.
    """
    ordered = sorted({get_string(header, "SOPInstanceUID"): header for header in headers}.items())
    series_uid = get_string(ordered[0][1], "SeriesInstanceUID") if ordered else ""
    notes: list[Diagnostic] = []
    scales: _Rescales = {}
    for uid, header in ordered:
        with _record_errors(notes, uid or series_uid):
            for image, attributes in frames.split_frames(header):
                with _record_errors(notes, uid):
                    frame = frames.read_frame(image, attributes)
                    scales[frame] = _read_rescale(frame)

    if pet := {frame: scale for frame, scale in scales.items() if frame.modality == "PT"}:
        scales = {frame: scale for frame, scale in scales.items() if frame not in pet}
        with _record_errors(notes, series_uid):
            factors, messages = suv.compute_suv_factors([frame.header for frame in pet])
            for (frame, (slope, intercept)), factor in zip(pet.items(), factors, strict=True):
                scales[frame] = (slope * factor, intercept * factor)
            notes += [Diagnostic(series_uid, text) for text in messages]

    stacks = _build_stacks(scales, notes)
    for stack in stacks:
        notes += _diagnose_stack(stack)
    return SeriesAssembly(stacks, _summarise_notes(notes, series_uid))


@contextmanager
def _record_errors(notes: list[Diagnostic], uid: str) -> Iterator[None]:
    try:
        yield
    except SkippedImage as reason:
        notes.append(Diagnostic.for_skipped(uid, str(reason)))
    except InputError as error:
        notes.append(Diagnostic(uid, str(error), problem=True))


def _summarise_notes(notes: list[Diagnostic], series_uid: str) -> tuple[Diagnostic, ...]:
    """Replace equal diagnostics of several images with one of the series."""
    summaries = []
    for first, *others in group_by(dict.fromkeys(notes), lambda note: note.text):
        text = f"{first.text} ({1 + len(others)} images, such as {first.uid})"
        summaries.append(Diagnostic(series_uid, text, first.problem) if others else first)
    return tuple(summaries)


def _read_rescale(frame: SliceFrame) -> tuple[float, float]:
    """Return the slope and intercept that give HU, or a PET's own units."""
    if frame.modality == "PT":
        return suv.read_pet_rescale(frame.header)
    if map_types := _SPECTRAL_MAP_TYPES & _get_type_values(frame.header):
        raise SkippedImage(f"a spectral map, with ImageType {min(map_types)}")
    type_string = get_string(frame.header, "ImageType").upper()
    if type_string.startswith("DERIVED") and _MATERIAL_MAP.search(type_string):
        raise SkippedImage("a spectral map, by a manufacturer's term in ImageType")
    if not _HOUNSFIELD.fullmatch(get_string(frame.header, "RescaleType")):
        raise SkippedImage("RescaleType is not HU, as in an iodine or perfusion map")
    slope, intercept = frames.get_rescale(frame.header)
    if not slope:
        raise InputError("RescaleSlope is 0")
    return slope, intercept


def _get_type_values(header: Dataset) -> set[str]:
    """Return the values of ImageType and FrameType. Where frames differ, ImageType says MIXED."""
    return {*get_image_type(header), *map(str.upper, get_strings(header, "ImageType"))}


def _is_monoenergetic(header: Dataset) -> bool:
    characteristics = get_first_item(header, "MultienergyCTCharacteristicsSequence")
    energy_kev = get_float(characteristics, "MonoenergeticEnergyEquivalent")
    return "VMI" in _get_type_values(header) or bool(energy_kev)


def _build_stacks(scales: _Rescales, notes: list[Diagnostic]) -> tuple[Stack, ...]:
    frame_uids = {frame: get_string(frame.header, "FrameOfReferenceUID") for frame in scales}
    if len(set(frame_uids.values())) == len(frame_uids) > 2:  # an anonymiser made one per image
        frame_uids = dict.fromkeys(frame_uids, "")
    stacks: list[Stack] = []
    for group in _group_parallel_frames(frame_uids):
        orientation, frame_uid = group[0].orientation, frame_uids[group[0]]
        phases = split_phases(group, orientation)
        is_only_phase = len(phases) == 1 and len(group) == len(scales)
        for phase in phases:
            if _is_volume(phase, orientation, is_only_phase):
                stacks.append(_build_stack(phase, orientation, len(stacks), frame_uid, scales))
            else:
                text = "passed over: a scout or single picture, which forms no volume"
                notes += [Diagnostic(item.frame.image.sop_instance_uid, text) for item in phase]
    return tuple(stacks)


def _group_parallel_frames(frame_uids: dict[SliceFrame, str]) -> list[list[SliceFrame]]:
    """Return the frames that could share a grid, the largest group first."""
    groups = group_by(frame_uids, lambda f: (f.modality, frame_uids[f], f.rows, f.columns))
    for axis in range(8):

        def get_coordinate(frame: SliceFrame, axis: int = axis) -> float:
            return (frame.orientation + frame.pixel_spacing)[axis]

        clusters = (cluster_by(group, get_coordinate, _GEOMETRY_TOLERANCE) for group in groups)
        groups = list(chain.from_iterable(clusters))
    for group in groups:  # the median goes first, so that no outlier sets the stack's geometry
        group.sort(key=lambda frame: (frame.orientation, frame.pixel_spacing))
        group.insert(0, group.pop(len(group) // 2))
    return sorted(groups, key=lambda group: (-len(group), group[0].orientation, group[0].position))


def _is_volume(phase: Phase, orientation: tuple[float, ...], is_only_phase: bool) -> bool:
    if not layout.is_axial(orientation):
        return len(phase) > 2  # scouts come in ones and twos
    return len(phase) > 1 or (is_only_phase and _get_thickness_mm(phase[0].frame) > 0)


def _get_thickness_mm(frame: SliceFrame) -> float:
    thickness = get_float(frame.header, "SliceThickness") or 0.0
    return thickness if 0.01 <= thickness <= _MAX_THICKNESS_MM else 0.0


def _build_stack(
    phase: Phase, orientation: tuple[float, ...], index: int, frame_uid: str, scales: _Rescales
) -> Stack:
    first, slices = phase[0].frame, []
    for item in phase:
        twins = tuple(duplicate.image for duplicate in item.duplicates)
        slices.append(Slice(item.frame.image, item.frame.position, *scales[item.frame], twins))
    return Stack(
        study_uid=get_string(first.header, "StudyInstanceUID"),
        series_uid=first.image.series_uid,
        phase=index,
        frame_of_reference_uid=frame_uid,
        modality=first.modality,
        rows=first.rows,
        columns=first.columns,
        orientation=orientation,
        pixel_spacing=first.pixel_spacing,
        slices=tuple(slices),
        tracer=identify_tracer(first.header) if first.modality == "PT" else "",
        thickness_mm=_get_thickness_mm(first),
        derived="DERIVED" in get_image_type(first.header),
        doubtful=first.modality == "PT" and suv.is_correction_unstated(first.header),
        monoenergetic=_is_monoenergetic(first.header),
    )


def _diagnose_stack(stack: Stack) -> list[Diagnostic]:
    uids = [twin.sop_instance_uid for item in stack.slices for twin in item.twins]
    notes = [Diagnostic.for_skipped(uid, "it repeats another image of its series") for uid in uids]
    if gaps := layout.find_gaps(stack):
        suffix = f", and at {len(gaps) - 1} more places" if len(gaps) > 1 else ""
        remedy = "send the missing images, or their replacements"
        text = f"{layout.describe_gap(stack, gaps[0])}{suffix}; {remedy}"
        notes.append(Diagnostic(stack.series_uid, text, problem=True))
    return notes
