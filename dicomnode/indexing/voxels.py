"""Reads the voxels around lesions. Every outline, site and descriptor gets them here."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.volume import load_volume
from dicomnode.jobs.instance_reader import InstanceReader
from retrieval.geometry import Box, Volume, select_thinned_indices


class StackVoxels:
    """One CT stack. A request that the last loaded volume covers decodes nothing."""

    def __init__(self, stack: Stack, reader: InstanceReader, loaded: Volume | None = None) -> None:
        self.stack, self.reader, self._loaded = stack, reader, loaded

    def load_volume(self, box: Box, margins_mm: ArrayLike = 0.0) -> Volume:
        """Return the same voxels as `imaging.volume.load_volume`, and raise as it does."""
        if self._loaded is not None:
            grid = layout.compute_grid(self.stack)
            grid.crop(box)  # raises if only the margin would reach the scan
            part = grid.crop(box.padded(margins_mm))
            start = np.rint(self._loaded.to_indices(part.affine[:3, 3])).astype(int)
            stop = start + part.voxels.shape
            if (start >= 0).all() and (stop <= self._loaded.voxels.shape).all():
                layout.check_no_gap(self.stack, box)
                return Volume(self._loaded.crop_indices(start, stop).voxels, part.affine)
        volume = load_volume(self.stack, self.reader.read_image, box, margins_mm)
        if self._loaded is None or volume.voxels.size >= self._loaded.voxels.size:
            self._loaded = volume
        return volume


def has_evicted_slices(stack: Stack, reader: InstanceReader) -> bool:
    return any(item.image.sop_instance_uid in reader.evicted for item in stack.slices)


def select_local_slices(stack: Stack, reader: InstanceReader, region: Box) -> Stack:
    """Return `stack` up to the nearest evicted slices beyond `region`, so that none is fetched.

    If a slice within `region` is evicted, it has to be fetched, and the whole stack is returned.
    """
    evicted = np.flatnonzero([s.image.sop_instance_uid in reader.evicted for s in stack.slices])
    region_depths_mm = region.corners @ layout.compute_normal(stack.orientation)
    depths_mm = layout.compute_depths(stack)[evicted]
    is_below, is_above = depths_mm < region_depths_mm.min(), depths_mm > region_depths_mm.max()
    if not len(evicted) or not (is_below | is_above).all():
        return stack
    start = evicted[is_below].max(initial=-1) + 1
    stop = evicted[is_above].min(initial=len(stack.slices))
    return replace(stack, slices=stack.slices[start:stop]) if stop - start > 1 else stack


def thin_stack(stack: Stack, max_step_mm: float, anchor_mm: ArrayLike | None = None) -> Stack:
    """Return every n-th slice of `stack`, at the widest step up to `max_step_mm`.

    They include the slice nearest to the point `anchor_mm`, or without one the first.
    """
    anchor_index = 0
    if anchor_mm is not None:
        anchor_depth_mm = layout.compute_normal(stack.orientation) @ np.asarray(anchor_mm)
        anchor_index = int(np.abs(layout.compute_depths(stack) - anchor_depth_mm).argmin())
    step_mm = layout.compute_step_mm(stack)
    slices = stack.slices[select_thinned_indices(step_mm, max_step_mm, anchor_index)]
    return replace(stack, slices=slices) if len(slices) > 1 else stack
