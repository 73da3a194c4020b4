"""Feature extraction: a study's files to its cases and descriptors. Runs in a worker, read-only."""

import hashlib
from typing import Any

import numpy as np
from msgspec.structs import replace

from dicomnode.annotations.placement import list_figure_lines
from dicomnode.annotations.shapes import classify_drawn_points
from dicomnode.imaging.layout import check_no_gap, find_images_in_box
from dicomnode.imaging.model import Diagnostic, SeriesAssembly, Stack
from dicomnode.imaging.pairing import PetCtPair, select_pet_ct
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from dicomnode.indexing.lesion_analysis import (
    LesionAnalyser,
    create_box_seed,
    create_figure_seed,
    hash_arrays,
)
from dicomnode.indexing.lesion_merging import (
    LesionCollector,
    add_mark_lines,
    clear_nodule_appearance,
)
from dicomnode.indexing.study_input import SeriesInput, StudyInput
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import PetCtCase, SliceCase
from dicomnode.storage.cases import AssembledSeries, IndexedCase
from dicomnode.storage.search_indexes import MethodSpec, get_index_spaces
from dicomnode.storage.study_results import DescribedCase, PetCtResult, StudyResult
from retrieval.errors import InputError, ReportableError
from retrieval.geometry import Box, Point
from retrieval.petct.base import ThoraxMethod
from retrieval.petct.hsm import PartitionedSlice
from retrieval.petct.lungs import NoChestError
from retrieval.petct.thorax import find_thorax


def extract_study(study: StudyInput) -> StudyResult:
    reader, diagnostics, new_assemblies = study.reader, list[Diagnostic](), {}
    stacks: list[Stack] = []
    for series in study.series:
        if (assembly := series.assembly) is None:
            assembly = _assemble_series(series, reader)
            new_assemblies[series.uid] = AssembledSeries(series.input_digest, assembly)
        stacks += assembly.stacks
        diagnostics += assembly.notes
    pair, pairing_diagnostics = select_pet_ct(stacks)
    digests = {series.uid: series.input_digest for series in study.series}
    analyser = LesionAnalyser(
        reader, study.method_specs, digests, study.analyses, study.descriptors
    )
    marks, lesions = (study.stored_marks, study.labelled), []
    collector = LesionCollector(stacks, reader, study.known_uids, analyser, *marks)
    for lesion in collector.collect_lesions(study.annotations, study.organs, study.detections):
        try:
            descriptors = analyser.describe_lesion(lesion.stack, lesion.analysis)
        except ReportableError as error:
            uid = next(iter(lesion.entry.mark_uids), lesion.stack.series_uid)
            diagnostics.append(Diagnostic(uid, f"a lesion is not indexed: {error}", problem=True))
        else:
            lesions.append(DescribedCase(lesion.indexed_case, descriptors))
    return StudyResult(
        new_assemblies,
        tuple(lesions),
        _extract_petct(study, pair) if pair else PetCtResult(""),
        tuple(collector.pending_marks),
        tuple(dict.fromkeys((*diagnostics, *collector.diagnostics, *pairing_diagnostics))),
        analyser.analyses,
        tuple(collector.dismissed_marks),
    )


def extract_box(
    stack: Stack,
    reader: InstanceReader,
    box: Box,
    specs: tuple[MethodSpec, ...],
    points_mm: tuple[Point, ...] = (),
) -> DescribedCase:
    """Describe the lesion at the planar figure `points_mm` or, without one, in `box`."""
    analyser = LesionAnalyser(reader, specs)
    analysis = analyser.analyse_seed(
        stack, create_figure_seed(points_mm) if points_mm else create_box_seed(box)
    )
    if analysis.is_in_air:
        raise InputError("no lesion there: the mark lies in air")
    case = clear_nodule_appearance(analysis.case)
    if points_mm:
        kind = classify_drawn_points(np.array(points_mm))
        lines_mm = tuple(list_figure_lines(kind, np.array(points_mm)))
        case = replace(add_mark_lines(case, stack, lines_mm), mark_lines=lines_mm)
    indexed = IndexedCase(case, analysis.content_digest)
    return DescribedCase(indexed, analyser.describe_lesion(stack, analysis))


def _assemble_series(series: SeriesInput, reader: InstanceReader) -> SeriesAssembly:
    headers, diagnostics = [], []
    for uid in series.image_uids:
        try:
            headers.append(reader.read_header(uid))
        except ReportableError as error:
            diagnostics.append(Diagnostic(uid, str(error), problem=True))
    assembly = assemble_series(headers)
    return SeriesAssembly(assembly.stacks, (*diagnostics, *assembly.notes))


def _extract_petct(study: StudyInput, pair: PetCtPair) -> PetCtResult | None:
    """Return None if the input digest equals that of the indexed PET-CT."""
    loaded = map(MethodSpec.load, study.method_specs)
    if not (methods := [method for method in loaded if isinstance(method, ThoraxMethod)]):
        return PetCtResult("")
    series_digests = {series.uid: series.input_digest for series in study.series}
    inputs = [(series_digests[stack.series_uid], stack.phase) for stack in (pair.ct, pair.pet)]
    index_names = [list(get_index_spaces(method)) for method in methods]
    digest = hashlib.sha256(repr([inputs, index_names]).encode()).hexdigest()
    if digest == study.petct_digest:
        return None
    try:
        return _describe_petct(digest, pair, study.reader, methods)
    except ReportableError as error:
        is_problem = not isinstance(error, NoChestError)
        diagnostic = Diagnostic(study.study_uid, f"the PET-CT is not indexed: {error}", is_problem)
        # A problem stores no digest, so that the next job tries again.
        return PetCtResult("" if is_problem else digest, diagnostics=(diagnostic,))


def _describe_petct(
    input_digest: str, pair: PetCtPair, reader: InstanceReader, methods: list[ThoraxMethod[Any]]
) -> PetCtResult:
    """The methods share one thorax, so the first one's origins and slices stand for all."""
    ct, suv = (load_volume(stack, reader.read_image) for stack in (pair.ct, pair.pet))
    thorax = find_thorax(ct, suv)
    results = {tuple(get_index_spaces(m)): m.describe_thorax(thorax) for m in methods}
    first = next(iter(results.values()))
    origins = [plane.origin for plane in first.slices]
    for stack in (pair.ct, pair.pet):
        check_no_gap(stack, Box.from_points(origins))
    digest = hash_arrays(ct.voxels, suv.voxels)
    planes = (item for result in results.values() for item in enumerate(result.slices))
    # HSM's level-0 block by slice; empty if HSM is off.
    halves = {index: plane.half for index, plane in planes if isinstance(plane, PartitionedSlice)}
    main_index = int(np.argmin([abs(origin[2] - first.origin[2]) for origin in origins]))
    case = _create_petct_case(PetCtCase, pair, first.origin, first.suv_max)
    indexed = IndexedCase(case, digest, thorax_half=halves.get(main_index))
    descriptors = {name: result.descriptor for (name, _), result in results.items()}
    cases = [DescribedCase(indexed, descriptors)]
    for index, plane in enumerate(first.slices):
        case = _create_petct_case(SliceCase, pair, plane.origin, plane.suv_max)
        half, has_focus = halves.get(index), bool(thorax.foci[index].any())
        indexed = IndexedCase(case, f"{digest} {index}", thorax_half=half, has_focus=has_focus)
        descriptors = {name: r.slices[index].descriptor for (_, name), r in results.items()}
        cases.append(DescribedCase(indexed, descriptors))
    return PetCtResult(input_digest, tuple(cases), has_focus=first.has_focus)


def _create_petct_case(
    case_type: type[PetCtCase], pair: PetCtPair, origin: Point, suv_max: float
) -> PetCtCase:
    ct, pet = pair.ct, pair.pet
    return case_type(
        ct.study_uid,
        ct.series_uid,
        ct.phase,
        origin,
        tuple(find_images_in_box(stack, Box(origin, origin))[0] for stack in (ct, pet)),
        pet_series_uid=pet.series_uid,
        pet_phase=pet.phase,
        suv_max=float(suv_max),
        tracer=pet.tracer,
    )
