"""Renders a frame as a consumer-format image (PS3.18 8.3.5.1), in a worker process."""

from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from scipy.special import expit

from dicomnode.dicom import values
from dicomnode.dicom.functional_groups import get_frame_group
from dicomnode.web.dicomweb import frames
from dicomnode.web.dicomweb.frames import ObjectSource
from retrieval.errors import InputError

MAX_VIEWPORT_PX = 4096
VIEWPORT_PATTERN = r"^([1-9][0-9]{0,8},[1-9][0-9]{0,8}(,(-?[0-9]{1,9}(\.[0-9]{1,20})?)?){0,4})?$"

type VoiWindow = tuple[float, float, str]
"""Centre, width, and the function: linear, linear-exact or sigmoid."""


@dataclass(frozen=True)
class SourceRegion:
    """In pixels. A missing extent reaches the image's edge, and a negative one flips that axis."""

    left: float = 0
    top: float = 0
    width: float | None = None
    height: float | None = None


@dataclass(frozen=True)
class RenderOptions:
    format: str  # as Pillow names it
    window: VoiWindow | None
    viewport: tuple[int, int] | None  # width and height to fit
    region: SourceRegion | None
    quality: int


def render_frame(source: ObjectSource, index: int, options: RenderOptions) -> bytes:
    """Return frame `index` (from 0) as an image file. Raises InputError if it is undecodable."""
    header, frame = source.load_header(), frames.read_frame_array(source, index)
    photometric = values.get_string(header, "PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        frame = apply_color_lut(frame, header)[..., :3]
        intensities = frame / np.iinfo(frame.dtype).max
    elif frame.ndim == 3:
        intensities = frame / (2 ** (values.get_integer(header, "BitsStored") or 8) - 1)
    else:
        rescale = get_frame_group(header, index, "PixelValueTransformationSequence") or header
        voi = get_frame_group(header, index, "FrameVOILUTSequence") or header
        modality_values = apply_modality_lut(frame, rescale)
        window = options.window or _get_default_window(voi, modality_values)
        intensities = _apply_window(modality_values, window)
        intensities = 1 - intensities if photometric == "MONOCHROME1" else intensities
    image = Image.fromarray((intensities * 255).round().astype(np.uint8))
    if options.region:
        image = _crop_image(image, options.region)
    if options.viewport:
        image = ImageOps.contain(image, options.viewport)
    file = BytesIO()
    image.save(file, options.format, quality=options.quality, compress_level=1)
    return file.getvalue()


def _get_default_window(attributes: Dataset, modality_values: NDArray[Any]) -> VoiWindow:
    centres, widths = (values.get_floats(attributes, k) for k in ("WindowCenter", "WindowWidth"))
    if centres and widths and widths[0] > 0:
        function = values.get_string(attributes, "VOILUTFunction").lower().replace("_", "-")
        return centres[0], widths[0], function or "linear"
    low, high = float(np.nanmin(modality_values)), float(np.nanmax(modality_values))
    return (low + high) / 2, high - low, "linear-exact"


def _apply_window(modality_values: NDArray[Any], window: VoiWindow) -> NDArray[Any]:
    """Return intensities from 0 to 1, by PS3.3 C.11.2.1.2 and C.11.2.1.3."""
    centre, width, function = window
    if function == "linear" and width >= 1:
        centre, width = centre - 0.5, width - 1
    offsets = np.nan_to_num(modality_values.astype(float) - centre) / max(width, 1e-9)
    return np.asarray(expit(4 * offsets) if function == "sigmoid" else (offsets + 0.5).clip(0, 1))


def parse_viewport(text: str) -> tuple[tuple[int, int] | None, SourceRegion | None]:
    """Return the output size and the source region of `text`, which matches `VIEWPORT_PATTERN`."""
    if not text:
        return None, None
    width, height, *region = text.split(",")
    if max(int(width), int(height)) > MAX_VIEWPORT_PX:
        raise InputError(f"viewport: at most {MAX_VIEWPORT_PX} pixels a side")
    names = ("left", "top", "width", "height")
    bounds = {name: float(value) for name, value in zip(names, region, strict=False) if value}
    return (int(width), int(height)), SourceRegion(**bounds) if bounds else None


def _crop_image(image: Image.Image, region: SourceRegion) -> Image.Image:
    left, right = _clip_interval(region.left, region.width, image.width)
    top, bottom = _clip_interval(region.top, region.height, image.height)
    image = image.crop((left, top, right, bottom))
    image = ImageOps.mirror(image) if (region.width or 0) < 0 else image
    return ImageOps.flip(image) if (region.height or 0) < 0 else image


def _clip_interval(offset: float, extent: float | None, size: int) -> tuple[int, int]:
    start = round(abs(offset))
    stop = size if extent is None else min(start + round(abs(extent)), size)
    if stop <= start:
        raise InputError("viewport: the source region holds no pixel of the image")
    return start, stop
