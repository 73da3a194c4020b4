"""Pairs the NIfTI images of a directory with their masks, by the usual naming conventions."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from retrieval.cases.nifti import get_nifti_stem, is_nifti
from retrieval.paths import iterate_files

_MASK_WORDS = r"masks?|labels?|segs?|segmentations?"
_IMAGE_WORDS = r"images?|imaging|imgs?|volumes?|scans?|ct"
_ROLE = rf"(?:(?P<mask>{_MASK_WORDS})|{_IMAGE_WORDS})"
_DIRECTORY_PATTERN = re.compile(rf"{_ROLE}(?:tr|ts)?")  # the Decathlon's imagesTr
_STEM_PATTERNS = (
    re.compile(rf"(?:(?P<name>.+)[-_. ])?{_ROLE}"),
    re.compile(rf"{_ROLE}[-_. ](?P<name>.+)"),
)
_CHANNEL_SUFFIX = "_0000"  # of nnU-Net's images


@dataclass
class ScanFiles:
    images: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)


def group_scan_files(directory: Path) -> dict[str, ScanFiles]:
    """Return the images and masks below `directory`, by the name that they share, in order."""
    scans: defaultdict[str, ScanFiles] = defaultdict(ScanFiles)
    for path in sorted(iterate_files(directory)):
        relative = path.relative_to(directory)
        if is_nifti(path) and not any(part.startswith(".") for part in relative.parts):
            name, is_mask = _parse_path(relative)
            (scans[name].masks if is_mask else scans[name].images).append(path)
    for name in [name for name in scans if name.endswith(_CHANNEL_SUFFIX)]:
        base = scans.get(name.removesuffix(_CHANNEL_SUFFIX))
        if base and not base.images and not scans[name].masks:
            base.images = scans.pop(name).images
    return dict(sorted(scans.items()))


def _parse_path(relative: Path) -> tuple[str, bool]:
    """Return the path without the words that state its role, and whether it is a mask."""
    parts, is_mask = [], False
    for part in relative.parts[:-1]:
        match = _DIRECTORY_PATTERN.fullmatch(part.lower())
        is_mask |= bool(match and match["mask"])
        parts.append("" if match else part)
    stem = get_nifti_stem(relative)
    if match := next(filter(None, (p.fullmatch(stem.lower()) for p in _STEM_PATTERNS)), None):
        is_mask |= bool(match["mask"])
        stem = stem[slice(*match.span("name"))] if match["name"] else ""
    return "/".join(filter(None, [*parts, stem])), is_mask
