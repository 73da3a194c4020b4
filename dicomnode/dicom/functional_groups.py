"""The functional groups of a multi-frame object (PS3.3 C.7.6.16): per frame, or else shared."""

from collections.abc import Sequence

from pydicom import Dataset

from dicomnode.dicom.values import get_first_item, get_integer, get_items
from retrieval.errors import InputError

PER_FRAME_GROUPS, _SHARED_GROUPS = 0x52009230, 0x52009229


def require_frame_count(header: Dataset) -> int:
    """Return NumberOfFrames. Raises InputError unless each frame has its functional groups."""
    frame_count = get_integer(header, "NumberOfFrames") or 1
    if (count := len(get_items(header, PER_FRAME_GROUPS))) != frame_count:
        raise InputError(
            f"PerFrameFunctionalGroupsSequence describes {count} of {frame_count} frames"
        )
    return frame_count


def get_frame_group(header: Dataset, index: int, keyword: str) -> Dataset:
    """Return the item of group `keyword` for the frame at `index`, from 0; empty if absent."""
    per_frame = get_items(header, PER_FRAME_GROUPS)
    if index < len(per_frame) and (group := get_first_item(per_frame[index], keyword)):
        return group
    return get_first_item(get_first_item(header, _SHARED_GROUPS), keyword)


def flatten_frame_groups(header: Dataset, keywords: Sequence[str]) -> list[Dataset]:
    """Return `header` once per frame, with the attributes of the groups in `keywords` merged in.

    Later groups take precedence. Raises InputError as `require_frame_count` does.
    """

    def merge_groups(attributes: Dataset, groups: Dataset) -> Dataset:
        elements = dict(attributes.items())
        for keyword in keywords:
            for item in get_items(groups, keyword)[:1]:
                elements.update(item.items())
        elements.update(groups.items())  # for the groups that may have several items
        return Dataset(elements)

    require_frame_count(header)
    shared = merge_groups(header, get_first_item(header, _SHARED_GROUPS))
    return [merge_groups(shared, groups) for groups in get_items(header, PER_FRAME_GROUPS)]
