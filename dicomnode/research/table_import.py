"""Recognises and imports manifests and tables of calipers, among the files given to `import`."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dicomnode.indexing.file_import import FileImport
from dicomnode.research.calipers import CALIPER_COLUMNS, import_calipers
from retrieval.cases.columns import IMAGE_COLUMN, PATIENT_COLUMN
from retrieval.errors import InputError
from retrieval.progress import ProgressCallback
from retrieval.spreadsheets import ColumnName, Spreadsheet, read_spreadsheet

MANIFEST_COLUMNS = IMAGE_COLUMN, PATIENT_COLUMN

_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_GENERIC_NAMES = ("lesions", "cases", "manifest")
_MAX_NAME_LENGTH = 24  # in characters, of a name that is taken from a path


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _try_read_table(path: Path, columns: Sequence[ColumnName]) -> Spreadsheet | None:
    """Return None unless `path` is a spreadsheet with `columns`."""
    with suppress(InputError, OSError):
        return read_spreadsheet(path, *columns) if is_spreadsheet(path) else None
    return None


def describe_unrecognised_table(path: Path) -> str:
    """Return why a spreadsheet that holds no reports is neither calipers nor a manifest."""
    causes = {}
    for kind, columns in (("calipers", CALIPER_COLUMNS), ("a manifest", MANIFEST_COLUMNS)):
        try:
            read_spreadsheet(path, *columns)
        except InputError as error:
            causes[str(error)] = f"as {kind}, {error}"
    return next(iter(causes)) if len(causes) == 1 else "; ".join(causes.values())


@dataclass
class TableImport:
    """`collection_paths` are manifests, or directories of NIfTI images and masks."""

    caliper_tables: list[Spreadsheet] = field(default_factory=list)
    collection_paths: list[Path] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # "cases", "calipers", "waiting_calipers"

    def add_path(self, path: Path) -> bool:
        """Return whether `path` is a table of calipers or a manifest, and so will be imported."""
        if table := _try_read_table(path, CALIPER_COLUMNS):
            self.caliper_tables.append(table)
        elif _try_read_table(path, MANIFEST_COLUMNS):
            self.collection_paths.append(path)
        else:
            return False
        return True

    def import_tables(
        self, batch: FileImport, name: str, labelled_by: str, progress: ProgressCallback
    ) -> None:
        """Each bad row goes to `batch.failures`. Without a `name`, a collection has its file's."""
        for table in self.caliper_tables:
            result = import_calipers(batch.node.store, table)
            batch.failures += result.failures
            batch.stored_study_uids |= result.study_uids
            self.counts["calipers"] += result.placed_count + result.waiting_count
            self.counts["waiting_calipers"] += result.waiting_count
        for path in self.collection_paths:
            from dicomnode.research.collection_import import Collection, import_collection
            from retrieval.cases.loading import read_cases  # SciPy is slow to import

            collection = Collection(name or _derive_name(path), labelled_by)
            try:
                cases = read_cases(path, progress=progress)
            except InputError as error:
                batch.failures.append(str(error))
            else:
                batch.failures += cases.problems
                self.counts["cases"] += import_collection(batch, collection, cases, progress)


def _derive_name(path: Path) -> str:
    path = path.absolute()
    name = path.parent.name if path.stem.lower() in _GENERIC_NAMES else path.stem
    return re.sub(r"[^\w-]+", " ", name).strip(" -")[:_MAX_NAME_LENGTH].strip() or "unnamed"
