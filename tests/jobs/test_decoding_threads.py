"""Workers decode on several threads, and a crash is still attributed to the right file."""

import os
import threading

import imagecodecs
import pytest
from pydicom.encaps import get_frame

from dicomnode.imaging.volume import load_volume
from dicomnode.jobs import worker_pool
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.synthetic.datasets import save_datasets
from dicomnode.util.errors import WorkerLostError
from tests.imaging.phantoms import are_equal, assemble_stack, encode_images, make_ct, make_noise
from tests.local_node import start_local_node


@pytest.fixture
def workers(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setattr(worker_pool, "DEFAULT_THREAD_COUNT", 3)
    workers = WorkerPool(1)
    yield workers
    workers.close()


@pytest.fixture
def series(tmp_path):
    images = encode_images(make_ct(), "JPEG-LS", tmp_path / "encoded")
    paths = save_datasets(images, tmp_path)
    files = {image.SOPInstanceUID: path.name for image, path in zip(images, paths, strict=True)}
    return images, InstanceReader(tmp_path, files, {})


def load_with_faulty_decoder(stack, reader, fatal_codestream):
    """Return the volume and whether the main thread decoded any of it."""
    decode, threads = imagecodecs.jpegls_decode, set()

    def decode_or_crash(codestream):
        threads.add(threading.current_thread())
        if codestream == fatal_codestream:
            os._exit(1)
        return decode(codestream)

    imagecodecs.jpegls_decode = decode_or_crash
    return load_volume(stack, reader.read_image), threading.main_thread() in threads


def test_a_worker_decodes_on_threads(workers, series):
    images, reader = series
    volume, used_main_thread = workers.call(
        load_with_faulty_decoder, assemble_stack(images), reader, b""
    )
    assert are_equal(volume, make_noise())
    assert not used_main_thread


@pytest.mark.parametrize("index", [0, 3])
def test_a_decoder_crash_is_attributed_to_its_own_file(workers, series, index):
    images, reader = series
    fatal_codestream = get_frame(images[index].PixelData, 0)
    with pytest.raises(WorkerLostError, match="crashed") as raised:
        workers.call(load_with_faulty_decoder, assemble_stack(images), reader, fatal_codestream)
    assert raised.value.file == reader.files[images[index].SOPInstanceUID]


def test_lossless_copy_of_a_stored_image_is_a_duplicate(tmp_path):
    images = make_ct()
    with start_local_node(tmp_path / "node", methods=["size"]) as node:
        node.send(*images)
        node.send(*encode_images(images[:1], "JPEG lossless", tmp_path / "encoded"))
        assert not node.list_problems(images[0].SOPInstanceUID)
