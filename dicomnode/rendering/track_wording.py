"""The text about a lesion's prior, and about a hit's later scans."""

from dicomnode.models import Answer, Hit, LesionCase, Prior
from dicomnode.rendering import wording
from retrieval.tracking.growth import VolumeChange

AUTOMATIC_MATCH = "automatic match, not reviewed"

_MAX_INTERVAL_IN_DAYS = 90  # a longer one is given in months
_DAYS_PER_MONTH = 365.25 / 12


def format_interval(days: int, *, abbreviated: bool = False) -> str:
    """Return "45 days" or, rounded, "26 months"; abbreviated, "45 d" or "26 mo"."""
    if abs(days) <= _MAX_INTERVAL_IN_DAYS:
        return f"{days} d" if abbreviated else wording.format_count(days, "day")
    return f"{round(days / _DAYS_PER_MONTH)} {'mo' if abbreviated else 'months'}"


def format_size_and_volume(case: LesionCase) -> str:
    """Return "14 × 12 mm, 1.2 mL"; without an outline, the size of the box."""
    size, measured = wording.format_measurements(case), case.measurements
    return f"{size}, {wording.format_volume(measured.volume_mm3)}" if measured else size


def format_long_axis(case: LesionCase) -> str:
    """Return "14 mm"; "" without an outline."""
    return wording.format_lengths(case.measurements.long_axis_mm) if case.measurements else ""


def format_change(change: VolumeChange | None, earlier: LesionCase, later: LesionCase) -> str:
    """Return "grew, volume +106%, doubling time 135 days", or why `change` is None."""
    if change is None:
        are_outlined = earlier.measurements and later.measurements
        cause = "outlined in different ways" if are_outlined else "not outlined in both scans"
        return f"not comparable, {cause}"
    if change.kind == "unchanged":
        return "no measurable change"
    text = f"{change.kind}, volume {change.ratio - 1:+.0%}".replace("-", "−")
    if change.doubling_days is None:
        return text
    return f"{text}, doubling time {wording.format_count(round(change.doubling_days), 'day')}"


def format_prior_interval(prior: Prior) -> str:
    return f"{format_interval((prior.query_date - prior.study_date).days)} earlier"


def format_comparison(prior: Prior, query: LesionCase) -> str:
    """Return the prior's date and size and the change since, as a sentence for a report."""
    subject = f"the prior of {prior.study_date}, {format_prior_interval(prior)}"
    change = format_change(prior.change, prior.case, query)
    suffix = f" ({AUTOMATIC_MATCH})" if prior.is_automatic else ""
    return f"Compared with {subject} ({format_size_and_volume(prior.case)}): {change}{suffix}."


def format_answer_comparison(answer: Answer) -> str:
    """Return `format_comparison` for the answer's prior; "" without one."""
    if answer.prior is None or answer.query.kind != "lesion":
        return ""
    return format_comparison(answer.prior, answer.query)


def format_hit_course(hit: Hit) -> str:
    """Return `wording.format_hit_summary`, and the hit's later scans if it has any."""
    return "; ".join(filter(None, (wording.format_hit_summary(hit), format_later_scans(hit))))


def format_later_scans(hit: Hit) -> str:
    """Return "later scans: 14 × 12 mm after 12 months, …", with no date; "" without any."""
    scans = [
        f"{wording.format_measurements(scan.case)} after {format_interval(scan.interval_days)}"
        for scan in hit.later_scans
    ]
    return f"later scans: {', '.join(scans)}" if scans else ""
