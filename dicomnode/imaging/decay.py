"""The decay of the injected dose at the time to which a PET's values refer."""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from math import expm1, log

from pydicom import Dataset

from dicomnode.dicom import values
from dicomnode.dicom.values import get_string
from dicomnode.imaging.frames import get_image_type, require_float
from dicomnode.imaging.tracers import get_radiopharmaceutical
from retrieval.errors import InputError

_DAY_S = 86_400.0
_MAX_HALF_LIVES = 10  # after these, a thousandth of the dose remains, too little to scan
_MAX_LEAD_S = 600.0  # a dynamic scan starts before the injection
_MAX_SCAN_DURATION = timedelta(hours=4)
_DEFAULT_DATE = date(2000, 1, 1)  # where dates were removed, only the times of day count
_VALID_YEARS = range(2, 9999)  # so that date arithmetic cannot overflow
_GE = re.compile(r"(?<![A-Z])(GE(MS|HC|HEALTH\w*|MEDICAL\w*)?|GENERAL ELECTRIC)(?![A-Z])", re.I)
# The private scan start by Manufacturer: its group, private creator and offset in the block.
_PRIVATE_SCAN_STARTS = {
    re.compile("SIEMENS", re.I): (0x0071, "SIEMENS MED PT", 0x22),
    _GE: (0x0009, "GEMS_PETD_01", 0x0D),
}


def compute_dose_fractions(headers: Sequence[Dataset], notes: list[str]) -> list[float]:
    """Return the fraction of the dose that remains, for each image. Appends assumptions to `notes`.

    Raises InputError if the attributes do not determine it.
    """
    first = headers[0]
    correction = _get_decay_correction(first)
    if correction == "ADMIN":
        notes.append("values are decay-corrected to the injection")
        return [1.0] * len(headers)
    half_life_s = require_float(get_radiopharmaceutical(first), "RadionuclideHalfLife", 1, 1e10)
    if correction == "START":
        timestamps = _find_reference_times(headers, half_life_s, notes)
    else:
        notes.append("values are not decay-corrected, so each slice is corrected by its own time")
        timestamps = [_compute_mid_frame_time(header, half_life_s) for header in headers]
    start = min(timestamps)
    uptake_s = _compute_uptake_s(first, start, half_life_s, notes)
    notes.append(f"uptake time {uptake_s / 60:.1f} min, half-life {half_life_s / 60:.1f} min")
    delays_s = [(timestamp - start).total_seconds() for timestamp in timestamps]
    if max(delays_s) > _MAX_HALF_LIVES * half_life_s:
        raise InputError("AcquisitionTime differs too much between slices for one scan")
    return [0.5 ** ((uptake_s + delay_s) / half_life_s) for delay_s in delays_s]


def _get_decay_correction(header: Dataset) -> str:
    is_corrected = get_string(header, "DecayCorrected").upper()  # of an Enhanced PET
    implied = {"YES": "START", "NO": "NONE"}.get(is_corrected)
    correction = get_string(header, "DecayCorrection").upper() or implied
    if correction not in ("START", "ADMIN", "NONE"):
        raise InputError("DecayCorrection is missing, or not START, ADMIN or NONE")
    return correction


def _convert_to_local(header: Dataset, timestamp: datetime | None) -> datetime | None:
    """Return `timestamp` in the time zone of the header's TM values, without a zone."""
    if timestamp is None or timestamp.year not in _VALID_YEARS:
        return None
    if timestamp.tzinfo and (zone := values.get_timezone(header)):
        timestamp = timestamp.astimezone(zone)
    return timestamp.replace(tzinfo=None)


def _get_local_datetime(header: Dataset, key: str | int) -> datetime | None:
    return _convert_to_local(header, values.get_datetime(header, key))


def _combine_date_time(header: Dataset, time_keyword: str, *date_keywords: str) -> datetime | None:
    if (time_of_day := values.get_time(header, time_keyword)) is None:
        return None
    days = (values.get_date(header, keyword) for keyword in (*date_keywords, "StudyDate"))
    day = next((day for day in days if day and day.year in _VALID_YEARS), _DEFAULT_DATE)
    return datetime.combine(day, time_of_day)


def _get_series_start(header: Dataset) -> datetime | None:
    return _combine_date_time(header, "SeriesTime", "SeriesDate", "AcquisitionDate")


def _get_acquisition_time(header: Dataset) -> datetime | None:
    if timestamp := _get_local_datetime(header, "FrameAcquisitionDateTime"):
        return timestamp
    timestamp = _combine_date_time(header, "AcquisitionTime", "AcquisitionDate", "SeriesDate")
    if timestamp is None:
        return _get_local_datetime(header, "AcquisitionDateTime")
    if values.get_date(header, "AcquisitionDate") or not (series := _get_series_start(header)):
        return timestamp
    # The day is the series', unless the scan ran past midnight or SeriesTime was rewritten later.
    latest = series + _MAX_SCAN_DURATION
    return latest - (latest - timestamp) % timedelta(days=1)


def _compute_mean_delay(header: Dataset, half_life_s: float, min_ms: float = 0) -> timedelta | None:
    """Return when, after its start, a frame's activity equals its mean: just before half-way."""
    keywords = ("ActualFrameDuration", "FrameAcquisitionDuration")
    stated_ms = [ms for key in keywords if (ms := values.get_float(header, key)) is not None]
    if not stated_ms or not min_ms <= max(stated_ms) < _DAY_S * 1000:
        return None
    rate, duration_s = log(2) / half_life_s, max(*stated_ms, 1.0) / 1000
    return timedelta(seconds=log(rate * duration_s / -expm1(-rate * duration_s)) / rate)


def _compute_mid_frame_time(header: Dataset, half_life_s: float) -> datetime:
    acquired, delay = _get_acquisition_time(header), _compute_mean_delay(header, half_life_s)
    if acquired is None or delay is None:
        keyword = "AcquisitionTime" if acquired is None else "ActualFrameDuration"
        raise InputError(f"{keyword} is missing, and DecayCorrection is NONE")
    return acquired + delay


def _find_reference_times(
    headers: Sequence[Dataset], half_life_s: float, notes: list[str]
) -> list[datetime]:
    """Return the time that each image was decay-corrected to, under DecayCorrection START.

    The order of the sources is that of the IBSI-SUV manual. SeriesTime alone is never used, since
    post-processing rewrites it.
    """
    acquisition_times = [_get_acquisition_time(header) for header in headers]
    first_acquisition = min(filter(None, acquisition_times), default=None)
    # Some scanners give every bed the scan's AcquisitionTime, which only the first bed started at.
    first_frames: dict[datetime | None, Dataset] = {}
    frames = list(zip(acquisition_times, headers, strict=True))
    for acquired, header in sorted(frames, key=lambda f: _get_frame_offset(f[1], timedelta.max)):
        first_frames.setdefault(acquired, header)

    stated_times = [
        _get_stated_reference_time(header, first_acquisition, acquired, notes)
        for acquired, header in frames
    ]
    # START names the start of the whole acquisition, so other frames may establish it.
    known_times = sorted(filter(None, stated_times))
    is_unambiguous = known_times and known_times[-1] - known_times[0] < timedelta(seconds=1)
    times = []
    for stated, acquired in zip(stated_times, acquisition_times, strict=True):
        try:
            times.append(stated or _compute_scan_start(first_frames[acquired], half_life_s, notes))
        except InputError:
            if not is_unambiguous:
                raise
            times.append(known_times[0])
    return times


def _get_stated_reference_time(
    header: Dataset, first_acquisition: datetime | None, acquired: datetime | None, notes: list[str]
) -> datetime | None:
    """Return the reference time if an attribute holds it."""
    if stated := _get_local_datetime(header, "DecayCorrectionDateTime"):
        return stated
    series_start = _get_series_start(header)
    if private_start := _get_private_scan_start(header):
        public_start = first_acquisition or series_start or private_start
        # Anonymisers shift the public dates and miss the private one.
        private_start += timedelta(days=round((public_start - private_start) / timedelta(days=1)))
        if abs(public_start - private_start) <= _MAX_SCAN_DURATION:
            notes.append("decay-corrected to the manufacturer's private scan start")
            return private_start
        notes.append("the private scan start is hours from the acquisition, and is ignored")
    if acquired and series_start and abs(acquired - series_start) < timedelta(seconds=1):
        return acquired
    return None


def _get_private_scan_start(header: Dataset) -> datetime | None:
    manufacturer = get_string(header, "Manufacturer")
    for pattern, address in _PRIVATE_SCAN_STARTS.items():
        if pattern.search(manufacturer) and (tag := values.find_private_tag(header, *address)):
            return _get_local_datetime(header, tag)
    return None


def _get_frame_offset[T](header: Dataset, default: T) -> timedelta | T:
    offset_ms = values.get_float(header, "FrameReferenceTime")
    is_valid = offset_ms is not None and 0 <= offset_ms < _DAY_S * 1000
    return timedelta(milliseconds=offset_ms or 0) if is_valid else default


def _compute_scan_start(header: Dataset, half_life_s: float, notes: list[str]) -> datetime:
    """Return the time that FrameReferenceTime counts from."""
    acquired, offset = _get_acquisition_time(header), _get_frame_offset(header, default=None)
    # GE's FrameReferenceTime refers to the frame's start, and others' to its average activity.
    is_ge = _GE.search(get_string(header, "Manufacturer"))
    delay = timedelta() if is_ge else _compute_mean_delay(header, half_life_s, min_ms=1)
    if acquired is None or offset is None or delay is None:
        keywords = ("AcquisitionTime", "FrameReferenceTime", "ActualFrameDuration")
        keyword = keywords[(acquired, offset, delay).index(None)]
        raise InputError(
            f"{keyword} is missing or invalid, and SeriesTime alone does not give the scan start"
        )
    notes.append("the scan start is computed from AcquisitionTime and FrameReferenceTime")
    return acquired + delay - offset


def _compute_uptake_s(
    header: Dataset, start: datetime, half_life_s: float, notes: list[str]
) -> float:
    """Return the seconds from the injection to `start`."""
    drug = get_radiopharmaceutical(header)
    stated = values.get_datetime(drug, "RadiopharmaceuticalStartDateTime")
    injected = _convert_to_local(header, stated)
    time_of_day = values.get_time(drug, "RadiopharmaceuticalStartTime")
    # StartTime is on the scanner's clock by definition. It settles a DateTime in a zone that
    # cannot be related to that clock, or one whose time an anonymiser set to midnight.
    is_unknown_zone = stated and stated.tzinfo and not values.get_timezone(header)
    if injected and time_of_day is not None and (is_unknown_zone or injected.time() == time()):
        injected = datetime.combine(injected.date(), time_of_day)

    earliest_s = -_MAX_LEAD_S if "DYNAMIC" in get_image_type(header) else -1.0
    latest_s = _MAX_HALF_LIVES * half_life_s
    if injected and earliest_s <= (start - injected).total_seconds() <= latest_s:
        return (start - injected).total_seconds()

    if time_of_day is None and injected:
        time_of_day = injected.time()
    if time_of_day is None:
        raise InputError("RadiopharmaceuticalStartTime and its DateTime are both missing")
    if latest_s >= _DAY_S:
        raise InputError(
            "RadiopharmaceuticalStartDateTime is missing or does not fit the scan's date, and "
            "this tracer may have been injected days before"
        )
    same_day_s = (start - datetime.combine(start.date(), time_of_day)).total_seconds()
    uptake_s = (same_day_s - earliest_s) % _DAY_S + earliest_s
    if uptake_s > latest_s:
        raise InputError("RadiopharmaceuticalStartTime is after the scan, or too long before it")
    if injected:
        notes.append(
            "the injection's date does not fit the scan's, so only its time of day is used"
        )
    elif same_day_s < earliest_s:
        notes.append("the injection is taken to be before midnight")
    return uptake_s
