"""Locates a lesion in the body from the scan around it."""

from contextlib import suppress

import numpy as np

from dicomnode.annotations.shapes import PointArray
from dicomnode.imaging.volume import load_volume
from dicomnode.indexing.voxels import StackVoxels, thin_stack
from dicomnode.jobs.instance_reader import InstanceEvictedError
from retrieval.errors import InputError, ReportableError
from retrieval.geometry import Box
from retrieval.lesion import lung
from retrieval.lesion.sampling import MAX_WIDTH_MM
from retrieval.sites.classes import VOXEL_MM
from retrieval.sites.site_map import (
    CONTEXT_MM,
    CONTEXT_STEP_MM,
    DETAIL_MM,
    Location,
    SiteMap,
    compute_site_map,
)


def load_site_map(voxels: StackVoxels, box: Box) -> SiteMap | None:
    """Return the site map around `box`; None if a slice is unreadable or evicted.

    It decodes only as many slices as the network resolves.
    """
    near, read_image = thin_stack(voxels.stack, VOXEL_MM), voxels.reader.read_image
    try:
        detail = load_volume(near, read_image, box, (MAX_WIDTH_MM, MAX_WIDTH_MM, DETAIL_MM))
        # The sparse slices pass through the lesion, so that they cover it at the scan's end too.
        last_indices = np.subtract(detail.voxels.shape, 1)
        anchor = detail.to_mm(detail.to_indices(box.centre).round().clip(0, last_indices))
        margins_mm = MAX_WIDTH_MM, MAX_WIDTH_MM, CONTEXT_MM + box.widths[2] / 2
        far = thin_stack(near, CONTEXT_STEP_MM, anchor)
        context = load_volume(far, read_image, Box(anchor, anchor), margins_mm)
        return compute_site_map(context, [box], detail=detail)
    except ReportableError, InstanceEvictedError:
        return None


def locate_lesion(voxels: StackVoxels, site_map: SiteMap | None, box: Box) -> Location:
    """Where the site network is unsure, aerated tissue around `box` still means lung."""
    location = Location()
    with suppress(InputError):  # `box` lies beyond the last slice that the map was made from
        location = site_map.locate(box) if site_map else location
    if not location.site and lung.is_in_lung(voxels.load_volume(box, lung.MARGINS_MM), box):
        return Location("lung")
    return location


def find_normal_structure(site_map: SiteMap | None, points_mm: PointArray) -> str:
    """Return the normal structure that a planar figure spans, or ""."""
    if site_map and len(points_mm) > 1:
        with suppress(InputError):  # as in `locate_lesion`
            return site_map.find_normal_structure(points_mm)
    return ""
