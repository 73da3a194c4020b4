"""Reads files as the node would, study by study. A worker decodes, since a codec may abort."""

import filecmp
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

from pydicom.uid import UID

from dicomnode.annotations.model import Annotation, Mark, MarkedLesion, OrganMask, find_ancestors
from dicomnode.annotations.targets import find_target_study
from dicomnode.dicom.files import DicomFile, find_dicom_files, identify_files
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, IMAGE_CLASSES
from dicomnode.imaging.model import Diagnostic, Stack
from dicomnode.imaging.pairing import select_pet_ct
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import read_pixels
from dicomnode.indexing.annotation_job import read_stored_annotation
from dicomnode.indexing.report_jobs import read_stored_report
from dicomnode.inspection.report import InspectedVolume, InspectionReport
from dicomnode.inspection.reports import list_batch_notes, serialise_report
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.models import LesionCase
from dicomnode.reports.dicom_reader import REPORT_SOP_CLASSES
from dicomnode.reports.files import is_report_file, read_report_files
from dicomnode.reports.model import ReportBatch
from dicomnode.reports.vocabulary import load_vocabulary
from dicomnode.util.errors import WorkerLostError
from dicomnode.util.grouping import group_by
from retrieval.errors import ReportableError
from retrieval.progress import ProgressCallback, ignore_progress, track_items

_MAX_ATTEMPTS = 3  # each without the file on which the last worker crashed


def inspect_paths(
    paths: Iterable[Path],
    workers: WorkerPool,
    progress: ProgressCallback = ignore_progress,
    vocabulary_path: Path | None = None,
    detect: bool = False,
) -> InspectionReport:
    """Return how the node would interpret the files under `paths`.

    Raises InputError only if a path does not exist, or if the vocabulary is invalid.
    """
    files: dict[str, DicomFile] = {}
    notes: list[Diagnostic] = []
    report_paths: list[Path] = []
    vocabulary = load_vocabulary(vocabulary_path)

    def record_skipped(path: Path, reason: str, is_problem: bool) -> None:
        text = reason if is_problem else f"passed over: {reason}"
        notes.append(Diagnostic(str(path), text, is_problem))

    def sort_other_file(path: Path, reason: str, is_problem: bool) -> None:
        if not is_problem and is_report_file(path):
            report_paths.append(path)
        else:
            record_skipped(path, reason, is_problem)

    file_paths = list(find_dicom_files(paths, sort_other_file))
    for file in identify_files(track_items(file_paths, "Listing", progress), record_skipped):
        if (first := files.setdefault(file.uid, file)) is file:
            continue
        if filecmp.cmp(file.path, first.path, shallow=False):
            record_skipped(file.path, f"a copy of {first.path}", is_problem=False)
        else:
            reason = f"it has the SOPInstanceUID of {first.path}, but other content"
            record_skipped(file.path, reason, is_problem=True)
    inspector = _Inspector(
        InspectionReport(files, notes, detections=[] if detect else None), workers
    )
    annotation_files = [file for file in files.values() if file.sop_class_uid in ANNOTATION_CLASSES]
    inspector.read_marks(track_items(annotation_files, "Reading marks", progress))
    studies = group_by(files.values(), lambda file: file.study_uid)
    for study in track_items(studies, "Reading studies", progress):
        inspector.read_study(study)
    for path, batch in chain(inspector.read_reports(), read_report_files(report_paths)):
        inspector.report.reports += (serialise_report(path, r, vocabulary) for r in batch.reports)
        notes += list_batch_notes(path, batch)
    return inspector.report


def _list_extremes(reader: InstanceReader, stack: Stack) -> tuple[list[float], list[str]]:
    """Return the minimum and maximum of each slice that decodes, and the errors of the others."""
    open_dataset = lru_cache(maxsize=1)(reader.read_image)
    extremes, failures = [], []
    for item in stack.slices:
        try:
            pixels = read_pixels(stack, item, open_dataset(item.image.sop_instance_uid))
            extremes += [round(float(pixels.min()), 4), round(float(pixels.max()), 4)]
        except ReportableError as error:
            failures.append(str(error))
    return extremes, failures


def _find_marked_lesions(
    reader: InstanceReader, parts: list[Annotation], organs: list[OrganMask], stacks: list[Stack]
) -> tuple[list[tuple[Stack, MarkedLesion]], list[Diagnostic]]:
    from dicomnode.indexing.lesion_analysis import LesionAnalyser
    from dicomnode.indexing.lesion_merging import LesionCollector

    collector = LesionCollector(stacks, reader, reader.files, LesionAnalyser(reader))
    found = collector.collect_lesions(parts, organs)
    lesions = [(x.stack, replace(x.marked, site=x.case.site)) for x in found if x.marked]
    return lesions, [*collector.diagnostics, *(x.diagnostic for x in collector.pending_marks)]


def _detect_lesions(reader: InstanceReader, stacks: list[Stack]) -> list[tuple[Stack, LesionCase]]:
    """Return the detections, likeliest first, whether or not a mark is on them."""
    from dicomnode.indexing.detecting import find_detections
    from dicomnode.indexing.lesion_analysis import LesionAnalyser
    from dicomnode.indexing.lesion_merging import LesionCollector

    analyser = LesionAnalyser(reader)
    detections, _ = find_detections(stacks, reader, analyser)
    found = LesionCollector(stacks, reader, reader.files, analyser).collect_lesions(
        (), (), detections
    )
    return sorted(((x.stack, x.case) for x in found), key=lambda item: -(item[1].score or 0))


class _Inspector:
    def __init__(self, report: InspectionReport, workers: WorkerPool) -> None:
        self.report, self._workers = report, workers
        files = report.files.values()
        self._study_uids = {uid: f.study_uid for f in files for uid in (f.uid, f.series_uid)}
        self._annotations: dict[str, list[Annotation]] = defaultdict(list)  # by study
        self._organs: dict[str, list[OrganMask]] = defaultdict(list)  # by study
        self._rejected_uids: set[str] = set()
        self._unreadable_uids: set[str] = set()  # of annotations, whose cause is already noted

    def read_marks(self, files: Iterable[DicomFile]) -> None:
        """Read the annotations, and assign each mark to the study of its images."""
        annotations = []
        for file in files:
            if annotation := self._run_task(file.uid, [file], read_stored_annotation, file.uid):
                self._unreadable_uids.update(() if annotation.study_uid else [file.uid])
                annotations.append(annotation)
                self.report.notes += annotation.notes
                self._rejected_uids.update(annotation.rejects)
        rejected = self._rejected_uids
        by_uid = {a.sop_instance_uid: a for a in annotations if a.sop_instance_uid not in rejected}
        replaced = {uid for annotation in by_uid.values() for uid in annotation.replaces}
        for uid, annotation in by_uid.items():
            ancestor_uids = find_ancestors(annotation, by_uid.get)
            resolved = replace(annotation, revises=ancestor_uids, is_replaced=uid in replaced)
            self._organs[annotation.study_uid] += () if uid in replaced else annotation.organs
            find_study_uid = partial(self._find_study_uid, by_uid, annotation)
            for marks in group_by(annotation.marks, find_study_uid):
                part = replace(resolved, marks=tuple(marks))
                self._annotations[find_study_uid(marks[0])].append(part)

    def read_study(self, files: list[DicomFile]) -> None:
        stacks: list[Stack] = []
        for series in group_by(files, lambda file: (file.series_uid, self._get_skip_reason(file))):
            first = series[0]
            if reason := self._get_skip_reason(first):
                uid = first.uid if len(series) == 1 else first.series_uid
                self.report.notes.append(Diagnostic.for_skipped(uid, reason))
            elif images := [file for file in series if file.sop_class_uid in IMAGE_CLASSES]:
                stacks += self._read_series(images)
        pet_ct, notes = select_pet_ct(stacks)
        self.report.pairs += [pet_ct] if pet_ct else []
        self.report.notes += notes
        parts = self._annotations[study_uid := files[0].study_uid]
        inputs = parts, self._organs[study_uid], stacks
        if parts and (result := self._run_task(study_uid, files, _find_marked_lesions, *inputs)):
            self.report.lesions += result[0]
            self.report.notes += result[1]
        if self.report.detections is not None:
            self.report.detections += (
                self._run_task(study_uid, files, _detect_lesions, stacks) or []
            )

    def read_reports(self) -> Iterator[tuple[Path, ReportBatch]]:
        """Yield the text reports. An SR without text is no loss, as it may hold marks."""
        skipped_uids = self._rejected_uids | self._unreadable_uids
        for file in self.report.files.values():
            if file.sop_class_uid in REPORT_SOP_CLASSES and file.uid not in skipped_uids:
                batch = self._run_task(file.uid, [file], read_stored_report, file.uid)
                if batch and (batch.reports or file.sop_class_uid not in ANNOTATION_CLASSES):
                    yield file.path, batch

    def _find_study_uid(self, by_uid: dict[str, Annotation], owner: Annotation, mark: Mark) -> str:
        """A mark whose study is not among the files is reported with its annotation's."""
        study_uid = find_target_study(owner, mark, by_uid.get, self._study_uids.get)
        is_present = study_uid in self._study_uids.values()
        return study_uid if is_present else self._study_uids[owner.sop_instance_uid]

    def _get_skip_reason(self, file: DicomFile) -> str:
        if file.uid in self._rejected_uids:
            return "a rejection note withdraws it"
        if file.sop_class_uid in IMAGE_CLASSES | ANNOTATION_CLASSES | REPORT_SOP_CLASSES:
            return ""
        return f"{UID(file.sop_class_uid).name} is neither CT, PET nor marks"

    def _read_series(self, files: list[DicomFile]) -> tuple[Stack, ...]:
        report, description = self.report, files[0].series_description
        reader = report.create_reader(file.uid for file in files)
        assembly = assemble_series([reader.read_header(file.uid) for file in files])
        report.notes += assembly.notes
        for stack in assembly.stacks:
            uid = stack.series_uid
            extremes, failures = self._run_task(uid, files, _list_extremes, stack) or ([], [])
            minimum, maximum = min(extremes, default=None), max(extremes, default=None)
            report.volumes.append(InspectedVolume(stack, description, minimum, maximum))
            if failures:
                suffix = f" ({len(failures)} slices fail)" if len(failures) > 1 else ""
                report.notes.append(Diagnostic(uid, failures[0] + suffix, problem=True))
        return assembly.stacks

    def _run_task[T](
        self, uid: str, files: list[DicomFile], task: Callable[..., T], *arguments: object
    ) -> T | None:
        """Call `task` on a reader of `files` in the worker. A failure is a problem of `uid`."""
        reader = self.report.create_reader(file.uid for file in files)
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._workers.call(task, reader, *arguments)
            except WorkerLostError as crash:
                failure = f"reading it {crash.reason} a decoder"
                failed_uids = (file.uid for file in files if str(file.path) == crash.file)
                self.report.quarantined.update(dict.fromkeys(failed_uids, failure))
            except (ReportableError, OSError, WorkerTaskError) as error:
                failure = str(error)
                break
        self.report.notes.append(Diagnostic(uid, failure, problem=True))
        return None
