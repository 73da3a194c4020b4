"""The text that readers see on cards, on the command line and in the console."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dicomnode.models import Answer, Case, Hit, Label, LesionCase, Outcome
from retrieval.contract import MAX_SIZE_RATIO
from retrieval.geometry import Box

if TYPE_CHECKING:
    from dicomnode.rendering.display import CtWindow

NO_HITS = "No earlier case was found."
NO_SIMILAR_CASE = "No close case of another patient was found."
NONE_CLOSE = "No earlier case is close. These are only the nearest."
REPLACES = "Replaces the earlier answer."
NO_LABEL = "No label"
MODEL_MADE = "model-made"
SEE_COMMENTS = "Label: see the image comments"

_MIN_VERY_CLOSE = 0.99
_MAX_COUNTED_TERMS = 3
_MAX_TILES = 10
_UNKNOWN = "unknown"
_LESION_SOURCES = {
    "reader": "reader's mark",
    "model": "model's mark",
    "report": "radiology report",
    "detector": "detector",
    "collection": "collection",
}
_BASES = {
    "pathology": "by pathology",
    "follow-up": "by follow-up",
    "report": "by radiology report",
    "reader": "by readers' opinion",
    "manual": "entered manually",
}
_OUTCOME_CLASSES = ("malignant", "benign", "indeterminate")
_SUBJECTS = {"lesion": "Marked lesion", "study": "Whole PET-CT", "slice": "PET-CT slice"}
_SOURCES = {
    "diagnosis": "confirmed diagnosis",
    "finding": "reader's finding",
    "model": f"{MODEL_MADE} finding",
}
_SCOPES = {"lesion": "lesion", "study": "whole study"}
PROVENANCES = {  # by a label's source, then its scope
    source: {scope: f"{source_text}, {scope_text}" for scope, scope_text in _SCOPES.items()}
    for source, source_text in _SOURCES.items()
}


def capitalize_first(phrase: str) -> str:
    """Return `phrase` with its first letter in upper case and the rest unchanged."""
    return phrase[:1].upper() + phrase[1:]


def format_closeness(hit: Hit) -> str:
    """Return the verdict on `hit` in words. A figure would be read as a probability."""
    if hit.is_close is None:
        return "closeness unknown"
    if not hit.is_close:
        return "not close"
    is_very_close = (hit.closeness or 0) >= _MIN_VERY_CLOSE
    return "very close in appearance" if is_very_close else "close in appearance"


def format_size(box: Box) -> str:
    """Return "21 × 18 × 16 mm": left to right, front to back, foot to head."""
    return format_lengths(*box.widths)


def format_lengths(*lengths_mm: float) -> str:
    return " × ".join(f"{mm:.0f}" if mm >= 1 else "<1" for mm in lengths_mm) + " mm"


def format_volume(volume_mm3: float) -> str:
    return f"{volume_mm3:.0f} mm³" if volume_mm3 < 999.5 else f"{volume_mm3 / 1000:.1f} mL"


def _format_hu(hu: float) -> str:
    return f"{round(hu)} HU".replace("-", "−")


def format_measurements(case: Case) -> str:
    """Return a lesion's two axes, or without an outline its box; or a PET-CT's SUVmax, or ""."""
    if case.kind != "lesion":
        return "" if case.suv_max is None else f"SUVmax {case.suv_max:.1f}"
    if case.measurements is None:
        return f"box {format_size(case.box)}"
    return format_lengths(case.measurements.long_axis_mm, case.measurements.short_axis_mm)


def format_site(case: Case) -> str:
    """Return "right upper lobe", "left kidney" or "liver"; "" if the site is unknown."""
    if case.kind != "lesion" or not case.site:
        return case.site
    organ = f"{case.lobe} lobe" if case.site == "lung" and case.lobe else case.site
    return f"{case.side} {organ}".strip()


def format_source(case: Case) -> str:
    """Return where a lesion is from, such as "detector, unconfirmed"; "" for a PET-CT."""
    if case.kind != "lesion":
        return ""
    source = f"collection {case.collection}" if case.collection else _LESION_SOURCES[case.source]
    return source if case.confirmed else f"{source}, unconfirmed"


def format_appearance(case: Case) -> str:
    """Return "solid, smooth margin" for a lung nodule; otherwise the mean HU, or ""."""
    if case.kind != "lesion" or (measured := case.measurements) is None:
        return ""
    margin = measured.margin and f"{measured.margin} margin"
    return _join_parts(measured.density or f"mean {_format_hu(measured.mean_hu)}", margin)


def list_facts(case: Case) -> dict[str, str]:
    """Return, by name, what a reader can compare. Cases of one kind have the same names."""
    if case.kind != "lesion":
        suv_max = _UNKNOWN if case.suv_max is None else f"{case.suv_max:.1f}"
        return {"SUVmax": suv_max, "Tracer": case.tracer or _UNKNOWN}
    measured = case.measurements
    density = measured and _join_parts(measured.density, f"mean {_format_hu(measured.mean_hu)}")
    margin = measured and (measured.margin or (measured.density and "uncertain"))
    return {
        "Size": format_measurements(case),
        "Density": density or _UNKNOWN,
        "Margin": margin or "not assessed",
        "Site": format_site(case) or _UNKNOWN,
        "Source": format_source(case),
    }


@dataclass(frozen=True)
class ComparisonRow:
    """One fact of a query and a hit. `agrees` is None if it is unknown or has no criterion."""

    name: str
    query: str
    hit: str
    agrees: bool | None


def list_comparison_rows(query: Case, hit: Case) -> list[ComparisonRow]:
    """Return size, density, margin and site side by side, or of PET-CTs SUVmax and tracer."""
    query_facts, hit_facts = list_facts(query), list_facts(hit)
    verdicts = _compare_lesions(query, hit) if query.kind == hit.kind == "lesion" else {}
    return [
        ComparisonRow(name, text, hit_facts[name], verdicts.get(name))
        for name, text in query_facts.items()
        if name != "Source"
    ]


def _compare_lesions(query: Case, hit: Case) -> dict[str, bool]:
    """Return, for each fact that both lesions have, whether they agree in it."""
    classes = {"Site": (query.site, hit.site)}
    first, second = (c.measurements if c.kind == "lesion" else None for c in (query, hit))
    verdicts = {}
    if first and second:
        shorter_mm, longer_mm = sorted((first.long_axis_mm, second.long_axis_mm))
        verdicts["Size"] = longer_mm <= MAX_SIZE_RATIO * shorter_mm
        classes["Density"] = first.density, second.density
        classes["Margin"] = first.margin, second.margin
    return verdicts | {name: a == b for name, (a, b) in classes.items() if a and b}


def list_details(case: Case) -> dict[str, str]:
    """Return `list_facts` with the measurements that cards have no room for."""
    details = list_facts(case)
    if case.kind != "lesion":
        return details
    if case.measurements:
        details = {"Size": "", "Volume": format_volume(case.measurements.volume_mm3)} | details
    if case.suv_max is not None:
        details["SUVmax"] = f"{case.suv_max:.1f}"
    return details


def list_fact_lines(case: Case) -> list[str]:
    """Return what is known of a lesion in up to three short lines; none for a PET-CT."""
    if case.kind != "lesion":
        return []
    details, measured = list_details(case), case.measurements
    margin = measured and measured.margin and f"{measured.margin} margin"
    lines = [
        _join_parts(details["Size"], details.get("Volume", "")),
        _join_parts(details["Density"], margin or "") if measured else "",
        _join_parts(format_site(case) or "site unknown", details["Source"]),
    ]
    return list(filter(None, lines))


def format_measurement_note(case: Case) -> str:
    """Return how a lesion was measured, or why it was not; "" for a PET-CT."""
    if case.kind != "lesion":
        return ""
    if case.measurements is None:
        cause = case.outline_error.rstrip(".")
        return f"Not measured: {cause}." if cause else "Not measured: it has no outline."
    # Partial volume with lung puts the mean of a small solid nodule hundreds of HU below its core.
    edge_note = " Mean HU includes the edge." if case.measurements.density else ""
    return f"Measured automatically, long × short axis.{edge_note}"


def format_measurement_sentence(case: Case, series_number: str, image_number: str) -> str:
    """Return a lesion's measurements as a sentence for a report; "" if it has none."""
    if case.kind != "lesion" or (measured := case.measurements) is None:
        return ""
    site = format_site(case)
    article = "" if site == "bone" else "a " if site == "lymph node" else "the "
    subject = f"{measured.density} lesion".strip() + (site and f" in {article}{site}")
    citation = _join_parts(
        series_number and f"series {series_number}", image_number and f"image {image_number}"
    )
    values = _join_parts(
        subject + (citation and f" ({citation})"),
        format_measurements(case),
        f"volume {format_volume(measured.volume_mm3)}",
        f"mean attenuation {_format_hu(measured.mean_hu)}"
        + (measured.density and " including the edge"),
    )
    return f"{capitalize_first(values)} (measured automatically)."


def _join_parts(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def format_outcome_basis(outcome: Outcome, basis: str = "") -> str:
    """Return the class and basis of `outcome`, such as "malignant, by pathology"."""
    is_repeated = outcome.outcome_class == outcome.term.lower()
    return _join_parts("" if is_repeated else outcome.outcome_class, basis or _BASES[outcome.basis])


def format_outcome(outcome: Outcome) -> str:
    """Return "Adenocarcinoma (malignant, by pathology)"."""
    return f"{capitalize_first(outcome.term)} ({format_outcome_basis(outcome)})"


def format_hit_basis(hit: Hit) -> str:
    """As `format_outcome_basis`, but a collection's label is attributed to its labeller."""
    if hit.outcome is None:
        return ""
    labeller = format_labeller(hit.case, hit.card_label) if hit.outcome.basis == "manual" else ""
    return format_outcome_basis(hit.outcome, labeller)


def describe_hit_result(hit: Hit) -> tuple[str, str]:
    """Return what `hit` turned out to be, or else its label, and on whose word; safe to file."""
    if hit.outcome:
        term, basis = capitalize_first(hit.outcome.term), format_hit_basis(hit)
    elif hit.card_label:
        term = hit.card_label.text
        basis = format_labeller(hit.case, hit.card_label) or format_provenance(hit.card_label)
    else:
        term, basis = NO_LABEL, ""
    return term, capitalize_first(basis)


def get_additional_label(hit: Hit) -> Label | None:
    """Return the label that a card shows below the outcome, unless it only repeats the term."""
    label, outcome = hit.card_label, hit.outcome
    return label if label and outcome and label.text.lower() != outcome.term.lower() else None


def format_provenance(label: Label) -> str:
    """Return the source and scope of `label`, such as "reader's finding, lesion"."""
    return PROVENANCES[label.source][label.scope]


def format_labeller(case: Case, label: Label | None) -> str:
    """Return "label by its radiologists" for a collection's lesion; otherwise ""."""
    if case.kind != "lesion" or not case.collection or not label or label.scope != "lesion":
        return ""
    return f"label by {case.labelled_by or 'the collection'}"


def format_short_provenance(case: Case, label: Label) -> str:
    """Return "Reader's finding", or "Whole study" for any label of that scope."""
    source = _SCOPES["study"] if label.scope == "study" else _SOURCES[label.source]
    return capitalize_first(format_labeller(case, label) or source)


def format_label(label: Label | None) -> str:
    """Return "Adenocarcinoma (confirmed diagnosis, whole study)"."""
    return f"{label.text} ({format_provenance(label)})" if label else NO_LABEL


def format_patient_relation(hit: Hit) -> str:
    return "SAME PATIENT, OTHER STUDY" if hit.same_patient else "OTHER PATIENT"


def format_subject(answer: Answer) -> str:
    """Return the name of the query case, such as "Lesion 2 of 3" or "Whole PET-CT"."""
    return answer.subject or _SUBJECTS[answer.query.kind]


def format_rank(answer: Answer, hit: Hit) -> str:
    return f"Similar case {hit.rank} of {len(answer.hits)}"


def format_method(answer: Answer) -> str:
    return f"Method {answer.method.upper()}"


def format_caution(answer: Answer) -> str:
    """Return the warning that must accompany an answer with no close hit; otherwise ""."""
    if not answer.hits:
        return NO_SIMILAR_CASE if answer.prior else NO_HITS
    return "" if list_close_hits(answer) else NONE_CLOSE


def format_window(window: CtWindow) -> str:
    return f"{window.name} window (W {window.width_hu:g}, L {window.level_hu:g})"


def format_hit_summary(hit: Hit) -> str:
    """Return one line about `hit` that is safe to file in the query study."""
    results = [format_outcome(hit.outcome)] if hit.outcome else []
    if hit.card_label or not hit.outcome:
        results.append(format_label(hit.card_label))
    facts = [format_measurements(hit.case), format_appearance(hit.case)]
    if isinstance(hit.case, LesionCase):
        facts += [format_site(hit.case) or "site unknown", format_source(hit.case)]
        facts.append(format_labeller(hit.case, hit.card_label))
    parts = [format_patient_relation(hit), *results, *facts, format_closeness(hit)]
    return "; ".join([*filter(None, parts), f"case {hit.case_code}"])


def list_close_hits(answer: Answer) -> list[Hit]:
    """Return the hits that a summary counts: the close ones, and those of unknown closeness."""
    return [hit for hit in answer.hits if hit.is_close is not False]


def list_tile_hits(answer: Answer) -> list[Hit]:
    """Return the hits that a summary's grid shows, in rank order."""
    return list_close_hits(answer)[:_MAX_TILES]


def format_no_close_hit(answer: Answer) -> str:
    if answer.prior:  # which is an earlier case too
        return NO_SIMILAR_CASE
    return "No earlier case is close." if answer.hits else "No close earlier case was found."


def format_grid_title(answer: Answer, shown_count: int) -> str:
    """Return "OTHER PATIENTS: 4 close cases, 1 of unknown closeness"."""
    hits = list_close_hits(answer)
    close_count = sum(bool(hit.is_close) for hit in hits)
    unknown_count = len(hits) - close_count
    own_count = sum(hit.same_patient for hit in hits)
    titles = {len(hits): "SAME PATIENT", 0: "OTHER PATIENTS"}
    patients = titles.get(own_count, "THIS AND OTHER PATIENTS")
    counts = _join_parts(
        format_count(close_count, "close case") if close_count else "",
        f"{format_count(unknown_count, 'case')} of unknown closeness" if unknown_count else "",
        f"the first {shown_count} shown" if shown_count < len(hits) else "",
    )
    return f"{patients}: {counts}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_outcome_counts(answer: Answer) -> str:
    """Return "Outcomes: 2 malignant, 1 benign, 2 unknown" for `list_close_hits`; "" for none.

    Only a lesion's own outcome counts. A PET-CT has none, so its study's diagnosis is counted.
    """
    if not (hits := list_close_hits(answer)):
        return ""
    if answer.query.kind == "lesion":
        title = "Outcomes"
        classes = Counter[str](hit.outcome.outcome_class for hit in hits if hit.outcome)
        counts = [(name, classes[name]) for name in _OUTCOME_CLASSES]
    else:
        title = "Study diagnoses"
        terms = Counter(filter(None, map(_get_study_diagnosis, hits)))
        counts = [*terms.most_common(_MAX_COUNTED_TERMS)]
        counts.append(("other", terms.total() - sum(count for _, count in counts)))
    counts.append((_UNKNOWN, len(hits) - sum(count for _, count in counts)))
    labels = Counter(_get_lesion_label(hit) for hit in hits if not hit.outcome)
    label_text = _format_counts([(name, labels[name]) for name in _OUTCOME_CLASSES])
    return f"{title}: {_format_counts(counts)}" + (label_text and f" (label only: {label_text})")


def _format_counts(counts: list[tuple[str, int]]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts if count)


def _get_lesion_label(hit: Hit) -> str:
    """Return in lower case what a reader or a collection calls the lesion; "" for a model."""
    label = hit.card_label
    return label.text.lower() if label and label.source == "finding" else ""


def _get_study_diagnosis(hit: Hit) -> str:
    label = hit.card_label
    is_diagnosis = label and (label.source, label.scope) == ("diagnosis", "study")
    return label.text if label and is_diagnosis else ""


def format_count_note(answer: Answer) -> str:
    """Return the line that must accompany `format_outcome_counts`."""
    notes, hits = ["A count of earlier cases, not a probability."], list_close_hits(answer)
    if len(hits) < len(answer.hits):
        notes.append("Hits that are not close are left out.")
    without_outcome = (hit for hit in hits if not hit.outcome)
    if answer.query.kind == "lesion" and any(map(_get_study_diagnosis, without_outcome)):
        notes.append("A study's diagnosis is not counted.")
    return " ".join(notes)


def list_tile_facts(hit: Hit) -> list[str]:
    """Return the lines below a hit's result in the summary's grid."""
    case = hit.case
    density = case.measurements.density if case.kind == "lesion" and case.measurements else ""
    facts = [format_measurements(case), density]
    if case.kind == "lesion":
        facts += [format_site(case) or "site unknown", format_source(case)]
    facts += [f"case {hit.case_code}", "same patient" if hit.same_patient else ""]
    facts.append("" if hit.is_close else format_closeness(hit))
    return [capitalize_first(fact) for fact in facts if fact]


def list_summary_lines(answer: Answer, comparison: str = "") -> list[str]:
    """Return the summary image's text, with the case code of every hit that it counts."""
    details = "; ".join(f"{name} {text}" for name, text in list_details(answer.query).items())
    hits = list_close_hits(answer)
    return [
        f"{format_subject(answer)}: {details}. {format_measurement_note(answer.query)}".strip(),
        comparison,
        format_outcome_counts(answer) or format_no_close_hit(answer),
        f"Cases {' '.join(hit.case_code for hit in hits)}" if hits else "",
        *(f"{hit.rank}. {format_hit_summary(hit)}" for hit in hits),
    ]
