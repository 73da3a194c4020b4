"""Radiology and pathology reports about synthetic studies, as HL7 v2 ORU messages."""

from datetime import date

from dicomnode.synthetic.datasets import SyntheticStudy


def build_radiology_message(study: SyntheticStudy, text: str) -> str:
    """Return the final report on `study`. Each line of `text` becomes an OBX segment."""
    request = {3: study.accession, 4: "^CT chest", 7: study.date, 18: study.accession, 24: "CT"}
    return _build_message(study, request, "18748-4^Diagnostic imaging study^LN", text)


def build_pathology_message(study: SyntheticStudy, collection_date: date, text: str) -> str:
    """Return a final diagnosis for the patient of `study`. The message names no study."""
    request = {
        3: f"P-{study.accession}",
        4: "11529-5^Surgical pathology^LN",
        7: f"{collection_date:%Y%m%d}",
        24: "SP",
    }
    return _build_message(study, request, "22637-3^Final diagnosis^LN", text)


def _build_message(study: SyntheticStudy, request: dict[int, str], code: str, text: str) -> str:
    number, issued = request[3], f"{request[7]}170000"
    patient = {3: study.patient_id, 5: study.patient_name, 7: study.birth_date, 8: study.sex}
    observations = (
        _format_segment("OBX", {1: str(index), 2: "TX", 3: code, 5: line, 11: "F"})
        for index, line in enumerate(text.splitlines(), start=1)
    )
    segments = [
        f"MSH|^~\\&|SYNTHETIC||||{issued}||ORU^R01|{number}|P|2.5.1",
        _format_segment("PID", patient),
        _format_segment("OBR", request | {22: issued, 25: "F"}),
        *observations,
    ]
    return "\r".join(segments) + "\r"


def _format_segment(name: str, fields: dict[int, str]) -> str:
    """`fields` maps field numbers to values."""
    return "|".join([name, *(fields.get(number, "") for number in range(1, max(fields) + 1))])
