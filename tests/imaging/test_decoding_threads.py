"""Decoding on several threads gives what one thread gives."""

import threading

import numpy as np
import pytest
from pydicom.encaps import encapsulate, get_frame

from dicomnode.dicom import decoder
from dicomnode.dicom.decoding_threads import SEVERAL_FILES, run_with_decoding_threads
from dicomnode.imaging import volume as volume_module
from dicomnode.imaging.volume import load_volume
from dicomnode.jobs import instance_reader
from dicomnode.synthetic.datasets import save_datasets
from retrieval.errors import InputError
from tests.imaging.phantoms import (
    are_equal,
    assemble_stack,
    copy_with_new_uids,
    encode_images,
    load_images,
    make_ct,
    make_noise,
)


def test_slices_are_decoded_at_the_same_time(tmp_path, monkeypatch):
    scan, barrier, decode = (
        make_noise(seed=71),
        threading.Barrier(2, timeout=60),
        decoder.decode_greyscale_frame,
    )
    images = encode_images(make_ct(scan), "JPEG-LS", tmp_path)
    monkeypatch.setattr(
        volume_module, "decode_greyscale_frame", lambda *args: (barrier.wait(), decode(*args))[1]
    )
    assert are_equal(run_with_decoding_threads(2, load_images, images), scan)


def test_gaps_and_repeated_images_load_as_on_one_thread(tmp_path):
    images = make_ct(make_noise(20))
    del images[10:17], images[3]
    images += copy_with_new_uids(images, "again")
    compressed = encode_images(images, "JPEG lossless", tmp_path)
    assert are_equal(run_with_decoding_threads(3, load_images, compressed), load_images(images))


def test_an_error_names_the_first_bad_image_and_leaves_no_thread(tmp_path):
    images, thread_count = encode_images(make_ct(), "JPEG-LS", tmp_path), threading.active_count()
    for image in images[2:5]:
        image.PixelData = encapsulate([get_frame(image.PixelData, 0)[:40] + b"\xff\xd9"])
    with pytest.raises(InputError, match=images[2].SOPInstanceUID):
        run_with_decoding_threads(4, load_images, images)
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize(
    ("syntax", "thread_count", "is_concurrent"),
    [("JPEG-LS", 2, True), ("JPEG-LS", 1, False), ("implicit VR", 2, False)],
)
def test_a_file_is_reported_only_while_no_other_is_being_decoded(
    syntax, thread_count, is_concurrent, tmp_path, monkeypatch
):
    images = encode_images(make_ct(), syntax, tmp_path / "encoded")
    names = [path.name for path in save_datasets(images, tmp_path)]
    files = dict(zip((image.SOPInstanceUID for image in images), names, strict=True))
    reported = []
    monkeypatch.setattr(instance_reader, "READ_LISTENERS", [reported.append])
    open_image = instance_reader.InstanceReader(tmp_path, files, {}).read_image
    volume = run_with_decoding_threads(
        thread_count, load_volume, assemble_stack(images), open_image
    )
    assert np.array_equal(volume.voxels, make_noise().voxels)
    assert reported == ([names[0], *[SEVERAL_FILES] * 7] if is_concurrent else names)
