"""Matches the mentions of a radiology report to the lesions and detections of its studies."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import sumprod
from operator import itemgetter

from msgspec.structs import replace

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.labels.link_candidates import (
    PAIRED_SITES,
    Candidate,
    differ,
    list_mention_candidates,
)
from dicomnode.reports.model import CitedImage, Mention
from dicomnode.storage import cases, catalogue
from dicomnode.storage.catalogue import SERIES
from dicomnode.storage.report_links import Link, SliceLocator
from dicomnode.storage.same_lesions import share_frame
from dicomnode.storage.tables import Txn
from retrieval.geometry import Point, to_point

SIZE_TOLERANCE_MM = 3.0
MAX_SIZE_RATIO = 1.5
MAX_CITED_SIZE_RATIO = 2.0  # on a cited image, for a lesion or a detection above the threshold
SLICE_TOLERANCE_MM = 1.5  # beyond half the distance between slices
_MIN_MASS_MM = 20.0  # a mass is over 30 mm by definition


@dataclass(frozen=True)
class _CitedSlice:
    stack: Stack
    index: int
    normal: Point
    depth_mm: float
    reach_mm: float

    @property
    def locator(self) -> SliceLocator:
        stack = self.stack
        return SliceLocator(stack.study_uid, stack.series_uid, stack.phase, self.index)


class MentionMatcher:
    """Matches mentions in the studies `study_uids`, which share one report."""

    def __init__(self, txn: Txn, study_uids: Sequence[str]) -> None:
        self._txn = txn
        self.stacks = [stack for uid in study_uids for stack in cases.list_study_stacks(txn, uid)]
        self._candidates = [c for uid in study_uids for c in list_mention_candidates(txn, uid)]
        self._index_slices = cache(self._index_slices_by_number)

    def match_mention(self, link: Link) -> Link:
        """Return `link` with the one candidate that fits its mention, or in state "review"."""
        mention = link.mention
        assert mention is not None
        citations = [image for image in mention.images if self._list_cited_stacks(image)]
        slices = [cited for image in citations for cited in self._find_slices(image)]
        link = replace(link, cited=slices[len(slices) // 2].locator if slices else None)
        if citations and not slices:
            return _send_to_review(link, "The cited image is not stored.")
        fitting = [c for c in self._candidates if self._fits(c, mention, slices)]
        fitting = [c for c in fitting if not c.is_below_threshold] or fitting
        is_distinct = not mention.is_multiple and (mention.size_mm or mention.finding == "mass")
        if not (fitting or mention.images or is_distinct):
            return replace(link, state="vague")
        if len(fitting) != 1:
            count = f"{len(fitting)} lesions or detections fit"
            return _send_to_review(link, f"{count}." if fitting else "Nothing fits.", fitting)
        [candidate] = fitting
        if cause := _describe_missing_evidence(candidate, mention, is_cited=bool(slices)):
            return _send_to_review(link, cause, fitting)
        detection = candidate.detection
        return replace(
            link,
            state="linked",
            evidence=_list_evidence(candidate, mention, citations),
            locator=candidate.locator,
            mark=detection and detection.create_mark(candidate.study_uid, "report"),
            candidates=(candidate.locator,),
        )

    def _fits(self, candidate: Candidate, mention: Mention, slices: list[_CitedSlice]) -> bool:
        if not candidate.may_be_at(mention):
            return False
        if not slices and candidate.is_below_threshold:
            return False
        if slices and not any(self._intersects(candidate, cited) for cited in slices):
            return False
        is_strong = bool(slices) and not candidate.is_below_threshold
        if not is_strong and differ(candidate.lobe, mention.lobe):
            return False
        sizes_mm = candidate.sizes_mm
        if mention.size_mm is None:
            return is_strong or mention.finding != "mass" or max(sizes_mm) >= _MIN_MASS_MM
        max_ratio = MAX_CITED_SIZE_RATIO if is_strong else MAX_SIZE_RATIO
        return any(are_sizes_alike(mention.size_mm, size_mm, max_ratio) for size_mm in sizes_mm)

    def _intersects(self, candidate: Candidate, cited: _CitedSlice) -> bool:
        box = candidate.box
        half_depth_mm = sumprod(box.widths, map(abs, cited.normal)) / 2
        distance_mm = abs(sumprod(box.centre, cited.normal) - cited.depth_mm) - half_depth_mm
        series_uids = candidate.series_uid, cited.stack.series_uid
        return distance_mm <= cited.reach_mm and share_frame(self._txn, *series_uids)

    def _list_cited_stacks(self, image: CitedImage) -> list[int]:
        """Return indices of `stacks`. Without a series number, the image may be in any axial CT."""

        def is_cited(stack: Stack) -> bool:
            if image.series is None:
                return stack.modality == "CT" and layout.is_axial(stack.orientation)
            attributes = SERIES.require(self._txn, stack.series_uid).attributes
            return _parse_number(attributes.get("SeriesNumber", "")) == image.series

        return [index for index, stack in enumerate(self.stacks) if is_cited(stack)]

    def _find_slices(self, image: CitedImage) -> list[_CitedSlice]:
        """A number is an InstanceNumber, or the position at which a viewer shows the image."""
        slices: list[_CitedSlice] = []
        for stack_index in self._list_cited_stacks(image):
            numbers, create_slice = self._index_slices(stack_index)
            first = bisect_left(numbers, image.image, key=itemgetter(0))
            stop = bisect_right(numbers, image.last_image or image.image, key=itemgetter(0))
            slices += map(create_slice, sorted({index for _, index in numbers[first:stop]}))
        return slices

    def _index_slices_by_number(
        self, stack_index: int
    ) -> tuple[list[tuple[int, int]], Callable[[int], _CitedSlice]]:
        """Return a stack's sorted pairs of number and slice index, and a factory of its slices."""
        stack = self.stacks[stack_index]
        numbers_by_uid = _read_instance_numbers(self._txn, stack.series_uid)
        numbers = sorted(
            (number, index)
            for index, image in enumerate(plane.image for plane in stack.slices)
            for number in (
                (image.frame,) if image.frame else numbers_by_uid.get(image.sop_instance_uid, ())
            )
        )
        normal = to_point(layout.compute_normal(stack.orientation))
        depths_mm = layout.compute_depths(stack).tolist()
        reach_mm = layout.compute_step_mm(stack) / 2 + SLICE_TOLERANCE_MM
        return numbers, lambda index: _CitedSlice(stack, index, normal, depths_mm[index], reach_mm)


def are_sizes_alike(first_mm: float, second_mm: float, max_ratio: float) -> bool:
    smaller_mm, larger_mm = sorted((first_mm, second_mm))
    return larger_mm <= max(smaller_mm + SIZE_TOLERANCE_MM, smaller_mm * max_ratio)


def resolve_rival_mentions(links: Sequence[Link]) -> list[Link]:
    """Send to review the mentions of one report that differ, and yet fit the same lesion.

    A mention that cites the lesion's image prevails over one that cites none.
    """

    links_by_locator = defaultdict(list)
    for link in links:
        links_by_locator[link.locator].append(link)

    def has_rival(link: Link) -> bool:
        return any(
            (other.cited or other.actor or not link.cited)
            and _are_different_lesions(link.mention, other.mention)
            for other in links_by_locator[link.locator]
        )

    cause = "Another mention in the report fits the same lesion."
    return [
        replace(link, state="review", evidence=(cause,), locator=None, mark=None)
        if link.state == "linked" and not link.actor and has_rival(link)
        else link
        for link in links
    ]


def _are_different_lesions(first: Mention | None, second: Mention | None) -> bool:
    assert first is not None and second is not None
    has_other_size = first.size_mm and second.size_mm and abs(first.size_mm - second.size_mm) > 1
    has_other_anatomy = differ(first.side, second.side) or differ(first.lobe, second.lobe)
    return bool(has_other_size) or has_other_anatomy or differ(first.site, second.site)


def _describe_missing_evidence(candidate: Candidate, mention: Mention, is_cited: bool) -> str:
    """Return why the only candidate that fits is still a guess; "" if it is not."""
    has_site, has_size = candidate.is_certainly_at(mention), mention.size_mm is not None
    has_side = bool(mention.side or mention.lobe) or candidate.site not in PAIRED_SITES
    if candidate.is_below_threshold:
        is_sufficient = has_site and (has_size or has_side)
    elif is_cited:
        is_sufficient = has_site or has_size
    elif mention.is_multiple:
        return "The sentence describes several lesions."
    else:
        has_lobe = candidate.lobe == mention.lobe != ""
        is_sufficient = has_site and has_side and (has_size or has_lobe or bool(candidate.entry))
    return "" if is_sufficient else "The report gives too little to tell that this is the lesion."


def _list_evidence(
    candidate: Candidate, mention: Mention, citations: Sequence[CitedImage]
) -> tuple[str, ...]:
    kind = "lesion" if candidate.entry else "detection"
    threshold = ", below the detector's threshold" if candidate.is_below_threshold else ""
    evidence = [f"The only {kind} that fits{threshold}."]
    if citations:
        evidence.append("It lies on a cited image.")
    pairs = zip(*((x.site, x.side, x.lobe) for x in (candidate, mention)), strict=True)
    if agreed := [value for value, stated in pairs if value == stated != ""]:
        evidence.append(f"Location agrees: {', '.join(agreed)}.")
    if mention.size_mm is not None:
        evidence.append(f"Reported {mention.size_mm:g} mm, found {candidate.long_axis_mm:.0f} mm.")
    return tuple(evidence)


def _send_to_review(link: Link, cause: str, candidates: Sequence[Candidate] = ()) -> Link:
    locators = tuple(candidate.locator for candidate in candidates)
    return replace(link, state="review", evidence=(cause,), candidates=locators)


def _read_instance_numbers(txn: Txn, series_uid: str) -> dict[str, tuple[int, int]]:
    """Return each image's InstanceNumber, and its position if the numbers do not start at 1."""
    instances = catalogue.list_instances(txn, series_uid)
    numbers = {i.uid: _parse_number(i.attributes.get("InstanceNumber", "")) for i in instances}
    known = {uid: number for uid, number in numbers.items() if number is not None}
    offset = min(known.values(), default=1) - 1
    return {uid: (number, number - offset) for uid, number in known.items()}


def _parse_number(text: str) -> int | None:
    try:
        return int(text)
    except ValueError:
        return None
