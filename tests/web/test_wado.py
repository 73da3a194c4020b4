"""WADO-RS part headers, thumbnails and viewports, against PS3.18."""

import email
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.eviction import mark_evicted
from tests.web.objects import build_instance_path, create_capture, create_noise
from tests.web.servers import run_local_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_local_server(tmp_path_factory.mktemp("wado")) as server:
        yield server


def get_pixels(server, path):
    response = server.http.get(path, headers={"Accept": "image/png"})
    assert response.status_code == 200, response.text
    return np.array(Image.open(BytesIO(response.content)))


def test_each_part_names_its_resource_and_length(server):
    server.store_datasets(image := create_capture(create_noise(2, 8, 8)))
    path = build_instance_path(image)
    for requested, expected in {
        path.partition("/series")[0]: [path],
        f"{path}/frames/2,1": [f"{path}/frames/2", f"{path}/frames/1"],
        f"{path}/bulk/7FE00010": [f"{path}/bulk/7FE00010"],
    }.items():
        response = server.http.get(requested)
        head = f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + response.content).get_payload()
        assert [part["Content-Location"] for part in parts] == [server.url + p for p in expected]
        assert all(int(p["Content-Length"]) == len(p.get_payload(decode=True)) for p in parts)


def test_a_study_thumbnail_shows_its_largest_series_and_fetches_nothing(server):
    scout = create_capture(create_noise(8, 8), StudyInstanceUID="2.25.1")
    series = [
        create_capture(
            create_noise(8 * n, 64), StudyInstanceUID="2.25.1", SeriesInstanceUID="2.25.2"
        )
        for n in (1, 2, 3, 4)
    ]
    for number, image in enumerate(series):
        image.InstanceNumber = number
    server.store_datasets(scout, *series)
    assert get_pixels(server, "/dicom-web/studies/2.25.1/thumbnail").shape == (48, 128)
    with server.node.store.write() as txn:
        mark_evicted(txn, INSTANCES.require(txn, series[2].SOPInstanceUID))
    assert get_pixels(server, "/dicom-web/studies/2.25.1/thumbnail").shape == (32, 128)
    assert server.http.get("/dicom-web/studies/2.25.9/thumbnail").status_code == 404


def test_a_viewport_selects_and_flips_a_source_region(server):
    server.store_datasets(image := create_capture(create_noise(32, 40)))
    path = f"{build_instance_path(image)}/rendered"
    frame = get_pixels(server, path)
    for viewport, expected in {
        "10,6,4,2,10,6": frame[2:8, 4:14],
        "10,6,,,-10,6": frame[:6, 9::-1],
        "10,6,4,2,10,-6": frame[7:1:-1, 4:14],
        "10,12,30,20": frame[20:, 30:],
    }.items():
        np.testing.assert_array_equal(get_pixels(server, f"{path}?viewport={viewport}"), expected)
    assert server.http.get(f"{path}?viewport=8,8,40,0").status_code == 400
