from copy import replace
from types import SimpleNamespace

import pytest

from dicomnode.imaging import layout
from dicomnode.search.answer_objects import RenderInput
from tests.rendering.test_measurement_objects import ORIENTATIONS, MeasuredScan


@pytest.mark.parametrize(
    ("orientation", "letters"), [("axial", "RLAP"), ("tilted", "RLAP"), ("coronal", "RLHF")]
)
def test_the_scene_is_the_marked_slice_in_its_own_plane(orientation, letters):
    scan = MeasuredScan(ORIENTATIONS[orientation])
    marked_slice = scan.stack.slices[10]  # two from the lesion's centre
    line = layout.convert_pixels_to_mm(scan.stack, marked_slice, [(22, 18), (38, 18)])
    case = replace(scan.case, marked_image=marked_slice.image, mark_lines=(line.tolist(),))
    images = {image.SOPInstanceUID: image for image in scan.images}
    reader = SimpleNamespace(read_image=images.get)
    scene = RenderInput(case, scan.stack, None, reader).load_scene()
    assert scene.ct.to_mm((0, 0, 0)) == pytest.approx(marked_slice.position)
    assert (scene.side_letters, len(scene.outline_paths)) == (letters, 1)
    [(start_mm, end_mm)] = scene.mark_paths
    assert end_mm - start_mm == pytest.approx((16 * 0.7, 0), abs=0.01)
