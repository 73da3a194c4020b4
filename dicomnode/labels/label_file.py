"""Imports confirmed diagnoses from a CSV or Excel file, matching each row to a study or lesion."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from dicomnode.labels.diagnoses import assign_diagnosis, list_outdated_answers, normalize_label
from dicomnode.labels.label_rows import keep_row, resolve_row
from dicomnode.labels.specimen_rows import read_specimen_row, store_specimen_rows
from dicomnode.reports.model import Report
from dicomnode.reports.spreadsheet_reader import PATIENT_COLUMN
from dicomnode.storage import pending_labels
from dicomnode.storage.cases import IndexedCase, list_cases_by_mark
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.pending_labels import LabelRow
from dicomnode.storage.report_screening import is_label_banned
from dicomnode.storage.reports import get_vocabulary
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotFoundError
from retrieval.errors import InputError
from retrieval.spreadsheets import MISSING_VALUES, SpreadsheetRow, read_spreadsheet

type _Target = IndexedCase | Study | LabelRow
"""A `LabelRow` stands for a study or lesion that is not stored yet."""

_LABEL_COLUMN = (
    "diagnosis",
    "label",
    "confirmed diagnosis",
    "final diagnosis",
    "pathology",
    "histology",
    "dx",
)
_ACCESSION_COLUMN = ("accession", "accession number", "accession no", "acc", "acc no")
_STUDY_COLUMN = ("study instance uid", "study uid", "study")
_LESION_COLUMN = ("lesion uid", "tracking uid", "lesion")

BATCH_SIZE = 200
"""Rows per transaction. A write transaction of this size takes milliseconds."""

_WRITER_YIELD_SECONDS = 0.002  # LMDB's write lock is not fair: let a waiting C-STORE acquire it
_DOTTED_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.(\d\d){1,2}|\d{4}\.\d{1,2}\.\d{1,2}")
_UID = re.compile(r"^\d+(\.\d+){2,}$|[012]\.[\d.]{14,}")  # alone, or too long for anything else


@dataclass(frozen=True)
class LabelImportResult:
    studies: int
    lesions: int
    empty: int  # rows without a label, which change nothing
    unmatched: list[str]
    unread_sheets: list[str]
    outdated_answers: list[int]  # sent with a former diagnosis
    kept: int = 0  # of the unmatched rows, those that are tried again as studies arrive


@dataclass
class _LabelPlan:
    """The rows of a file, resolved. Each target has the rows that name it."""

    targets: dict[object, _Target] = field(default_factory=dict)
    rows_by_target: defaultdict[object, list[tuple[SpreadsheetRow, LabelRow]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    specimens: dict[SpreadsheetRow, Report] = field(default_factory=dict)
    causes: dict[SpreadsheetRow, str] = field(default_factory=dict)  # why a row is not used
    kept_rows: set[SpreadsheetRow] = field(default_factory=set)

    def add_row(self, txn: Txn, row: SpreadsheetRow) -> None:
        """Raises InputError if the row is invalid or ambiguous."""
        label = _read_row(txn, row)
        try:
            self.specimens[row] = read_specimen_row(row, label.text, get_vocabulary(txn))
        except InputError:
            if not label.key:
                raise
        targets: Sequence[_Target] = [label]
        try:
            targets = resolve_row(txn, label) if label.key else []
        except NotFoundError as error:
            self.causes[row] = str(error)
            self.kept_rows.add(row)
        for target in targets:
            self.targets[key := _get_target_key(target)] = target
            self.rows_by_target[key].append((row, label))

    def drop_contradictions(self) -> None:
        for key, rows in self.rows_by_target.items():
            if len({label.text.casefold() for _, label in rows}) > 1:
                del self.targets[key]
                listed = ", ".join(row.location for row, _ in rows[:10])
                message = (
                    f"rows {listed} give one case different labels; keep one, or name each lesion"
                )
                unused_rows = [row for row, _ in rows if row not in self.specimens]
                self.causes |= dict.fromkeys(unused_rows, message)
                self.kept_rows.difference_update(unused_rows)


def import_label_file(
    store: Store, path: Path, actor: str, dry_run: bool = False
) -> LabelImportResult:
    """Apply the rows of the file at `path`, and list those that match nothing with the reason.

    Every row is resolved before the first is written, and an interrupted call can be repeated.
    `dry_run` writes nothing. Raises InputError if the file is unreadable or lacks a column.
    """
    key_columns = _ACCESSION_COLUMN + _STUDY_COLUMN + _LESION_COLUMN + PATIENT_COLUMN
    sheet = read_spreadsheet(path, _LABEL_COLUMN, key_columns)
    rows, plan = [row for row in sheet if _get_cell(row, _LABEL_COLUMN)], _LabelPlan()
    for batch in batched(rows, BATCH_SIZE, strict=False):
        with store.read() as txn:
            for row in batch:
                try:
                    plan.add_row(txn, row)
                except InputError as error:
                    plan.causes[row] = str(error)
    plan.drop_contradictions()
    targets = plan.targets.values()
    if not dry_run:
        labels = ((target, plan.rows_by_target[key][0][1]) for key, target in plan.targets.items())
        _write_labels(store, labels, actor)
    study_uids = {_get_study_uid(target) for target in targets} - {""}
    lesion_ids = {target.id for target in targets if isinstance(target, IndexedCase)}
    for row, result in store_specimen_rows(store, plan.specimens, actor, dry_run):
        study_uids.update(result.study_uids)
        if result.case_id is not None:
            lesion_ids.add(result.case_id)
            plan.causes.pop(row, None)
        else:
            plan.causes[row] = result.cause
            plan.kept_rows.update([row] if result.is_kept else [])
    outdated_ids: set[int] = set()
    for uids in batched(study_uids, BATCH_SIZE, strict=False):
        with store.read() as txn:
            outdated_ids.update(int(delivery.id) for delivery in list_outdated_answers(txn, uids))
    return LabelImportResult(
        sum(isinstance(target, Study) for target in targets),
        len(lesion_ids),
        len(sheet) - len(rows),
        [f"row {row.location}: {plan.causes[row]}" for row in rows if row in plan.causes],
        list(sheet.unread_sheets),
        sorted(outdated_ids),
        len(plan.kept_rows & plan.causes.keys()),
    )


def _write_labels(store: Store, labels: Iterable[tuple[_Target, LabelRow]], actor: str) -> None:
    for batch in batched(labels, BATCH_SIZE, strict=False):
        study_uids = set()
        with store.write() as txn:
            for target, label in batch:
                pending_labels.remove_pending_label(txn, label)
                if isinstance(target, LabelRow):
                    if not is_label_banned(txn, store.exclusions.load(), label):
                        keep_row(txn, label)
                # `forget` may have erased the study since the row was resolved.
                elif STUDIES.has(txn, study_uid := _get_study_uid(target)):
                    assign_diagnosis(txn, target, label.text)
                    study_uids.add(study_uid)
        store.audit.record(actor, "label", studies=sorted(study_uids))
        time.sleep(_WRITER_YIELD_SECONDS)


def _get_target_key(target: _Target) -> object:
    if isinstance(target, LabelRow):
        return target.key, target.patient_id
    return target.uid if isinstance(target, Study) else target.id


def _get_study_uid(target: _Target) -> str:
    if isinstance(target, LabelRow):
        return ""
    return target.uid if isinstance(target, Study) else target.case.study_uid


def _get_cell(row: SpreadsheetRow, column: tuple[str, ...]) -> str:
    text = row.get_string(column)
    return "" if text.casefold() in MISSING_VALUES else text


def _get_uid(
    row: SpreadsheetRow, column: tuple[str, ...], is_stored: Callable[[str], object]
) -> str:
    """Return the row's UID, or "". The last name in `column` may also head free text."""
    if uid := _get_cell(row, column[:-1]):
        return uid
    text = _get_cell(row, column[-1:])
    is_uid = _UID.search(text) and not _DOTTED_DATE.fullmatch(text)
    return text if text and (is_uid or is_stored(text)) else ""


def _read_row(txn: Txn, row: SpreadsheetRow) -> LabelRow:
    return LabelRow(
        normalize_label(row.get_string(_LABEL_COLUMN)),
        _get_uid(row, _LESION_COLUMN, lambda uid: list_cases_by_mark(txn, uid)),
        _get_uid(row, _STUDY_COLUMN, lambda uid: STUDIES.has(txn, uid)),
        _get_cell(row, _ACCESSION_COLUMN),
        _get_cell(row, PATIENT_COLUMN),
    )
