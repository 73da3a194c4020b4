"""Sorts the paths given to `import` by what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dicomnode.dicom.files import find_dicom_files
from dicomnode.reports.files import is_report_file
from dicomnode.research.table_import import TableImport, describe_unrecognised_table, is_spreadsheet
from retrieval.cases.nifti import is_nifti
from retrieval.errors import InputError
from retrieval.paths import is_dir


@dataclass
class ImportInputs:
    """`skipped` and `failures` have a line, with the cause, for each file that is not imported."""

    dicom_paths: list[Path] = field(default_factory=list)
    report_paths: list[Path] = field(default_factory=list)
    tables: TableImport = field(default_factory=TableImport)
    skipped: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def classify_inputs(paths: Sequence[Path], has_collection: bool) -> ImportInputs:
    """Raises InputError if nothing can be imported.

    A manifest that lies among DICOM files is skipped unless it is named, or `has_collection`.
    """
    inputs, others = ImportInputs(), dict[Path, str]()

    def record_skip(path: Path, reason: str, is_problem: bool) -> None:
        if is_problem:
            inputs.failures.append(f"{path}: {reason}")
        elif is_report_file(path):
            inputs.report_paths.append(path)
        elif not inputs.tables.add_path(path):
            is_named_table = path in paths and is_spreadsheet(path)
            others[path] = describe_unrecognised_table(path) if is_named_table else reason

    inputs.dicom_paths = list(find_dicom_files(paths, record_skip))
    manifests = inputs.tables.collection_paths
    if inputs.dicom_paths and not has_collection:
        others |= {
            path: "a manifest: name it to import it" for path in manifests if path not in paths
        }
        manifests[:] = [path for path in manifests if path in paths]
    elif has_collection and not manifests:
        manifests += filter(is_dir, paths)
    inputs.skipped = [
        f"{p}: {cause}" for p, cause in others.items() if not (manifests and is_nifti(p))
    ]
    if not (inputs.dicom_paths or inputs.report_paths or manifests or inputs.tables.caliper_tables):
        cause = next(iter(inputs.failures + inputs.skipped), "the directory is empty")
        hint = "; for NIfTI, give a manifest or --collection" if any(map(is_nifti, others)) else ""
        raise InputError(f"there is no DICOM file to import: {cause}{hint}")
    return inputs
