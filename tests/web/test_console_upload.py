"""Adding files and ZIP archives: the outcome of each file, the limits, and the page's summary."""

import json
import re
from base64 import b64encode
from copy import deepcopy
from io import BytesIO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest
from playwright.sync_api import expect
from pydicom.uid import ImplicitVRLittleEndian

from dicomnode.dicom.building import encode_file
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from dicomnode.web.dicomweb.upload import ZipReader
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    options = {"web": f"{WEB_SETTINGS}\nmax_upload_mb = 8", "dicom": "max_object_mb = 1"}
    with WebNode(
        tmp_path_factory.mktemp("upload"), more='methods = ["comb"]', **options
    ) as running:
        yield running


def create_zip(members, compression=ZIP_DEFLATED):
    file = BytesIO()
    with ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def upload_file(http, name, content):
    response = http.post("/dicom-web/files", content=content, headers={"X-File-Name": name})
    assert response.status_code == 200, response.text
    results = [json.loads(line) for line in response.text.splitlines() if line]
    return {result["name"]: (result["outcome"], result["detail"]) for result in results}


def drop_files(page, files):
    transfer = page.evaluate_handle(
        """files => {
          const transfer = new DataTransfer();
          for (const [name, content] of files) {
            transfer.items.add(new File([Uint8Array.fromBase64(content)], name));
          }
          return transfer;
        }""",
        [[name, b64encode(content).decode()] for name, content in files.items()],
    )
    page.locator("main").dispatch_event("drop", {"dataTransfer": transfer})


def test_each_file_gets_its_exact_outcome(http, lesions):
    images = build_ct_series(lesions[0].ct, SyntheticStudy.from_name("outcomes"))
    upload_file(http, "first.zip", create_zip({f"{i}": encode_file(images[i]) for i in range(4)}))
    reencoded, altered, corrected = map(deepcopy, images[1:4])
    reencoded.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    reencoded.save_as(implicit := BytesIO(), enforce_file_format=True)
    altered.PixelData = bytes(len(altered.PixelData))
    corrected.StudyDescription = "Corrected"
    mark = build_report(images, lesions[0].box, finding="Nodule")
    mark.PatientID = "another"
    require_json(
        http.post("/api/admin/exclusions", json={"patient_ids": ["X"], "level": "never-stored"})
    )
    excluded = build_ct_series(lesions[0].ct, SyntheticStudy.from_name("excluded", patient_id="X"))[
        0
    ]
    expected = {
        "same": (encode_file(images[0]), "repeated"),
        "reencoded": (implicit.getvalue(), "repeated"),
        "altered": (encode_file(altered), "conflicting"),
        "corrected": (encode_file(corrected), "corrected"),
        "../outside": (encode_file(images[4]), "new"),
        "mark": (encode_file(mark), "conflicting"),
        "excluded": (encode_file(excluded), "excluded"),
        "truncated": (encode_file(images[5])[:-100], "failed"),
        "empty.dcm": (b"", "failed"),
        "large": (bytes(2 << 20), "failed"),
        "damaged.zip": (b"PK", "failed"),
        "DICOMDIR": (encode_file(images[5]), "skipped"),
        "__MACOSX/._a.dcm": (b"metadata", "skipped"),
        "README": (b"text", "skipped"),
    }
    archive = create_zip({name: content for name, (content, _) in expected.items()})
    results = upload_file(http, "a.zip", archive)
    assert {name: outcome for name, (outcome, _) in results.items()} == {
        f"a.zip/{name}": outcome for name, (_, outcome) in expected.items()
    }


def test_a_zip_file_past_a_limit_is_refused_by_name(node, http):
    nested = create_zip({"b.zip": create_zip({"c.zip": create_zip({"d": b""}), "e": b""})})
    valid = create_zip({"b": b"some text" * 9})
    encrypted = bytearray(valid)
    encrypted[valid.index(b"PK\1\2") + 8] |= 1
    for content, name, cause in [
        (nested, "a.zip/b.zip/c.zip", "nested more than 2 deep"),
        (create_zip({"b": bytes(9 << 20)}), "a.zip", "over 8 MB"),
        (create_zip({"b": b"text"}, ZIP_BZIP2), "a.zip/b", "method 12"),
        (bytes(encrypted), "a.zip/b", "encrypted"),
        (valid[:33] + b"\xff\xff" + valid[35:], "a.zip/b", "damaged"),
        (valid[:-10], "a.zip", "not readable as a ZIP"),
    ]:
        outcome, detail = upload_file(http, "a.zip", content)[name]
        assert outcome == "failed" and cause in detail
    assert upload_file(http, "a.zip", create_zip({})) == {}
    with node.create_client(READER_TOKEN) as reader:
        assert reader.post("/dicom-web/files", content=b"").status_code == 403


def test_nested_archives_share_the_limit_on_files():
    inner = create_zip({"1": b"", "2": b""})
    archive = BytesIO(create_zip({"a.zip": inner, "b.zip": inner}))
    files = dict(ZipReader(5, 1000, 1000).iterate_files("x.zip", archive))
    assert list(files) == ["x.zip/a.zip/1", "x.zip/a.zip/2", "x.zip/b.zip"]
    assert "over 5 files" in str(files["x.zip/b.zip"])


def test_the_summary_is_exact_and_stays(browser, node, lesions):
    first, *images = build_ct_series(lesions[0].ct, SyntheticStudy.from_name("summary"))
    archive = create_zip({f"CT/{i}": encode_file(image) for i, image in enumerate(images)})
    files = {
        "Prüfung.zip": archive,
        "first.dcm": encode_file(first),
        "<b>damaged.dcm": encode_file(first)[:-100],
        "notes.txt": b"text",
    }
    with open_console(browser, node) as console:
        page = console.page
        page.goto("/#/")
        expect(console.get_button("Add files")).to_be_visible()
        count = len(images) + 1
        for headline in (f"Added {count} files to 1 study", f"Already stored: {count} files"):
            drop_files(page, files)
            summary = page.locator(".upload-summary")
            expect(summary).to_contain_text(headline)
            node.wait_until_idle()
            summary.get_by_role("link", name="Open").click()
            assert console.query.pixel_counts["grey"] > 3
            for text in ("Passed over 1 file", "Refused 1 file", "<b>damaged.dcm"):
                expect(summary.get_by_text(text)).to_be_visible()
            assert len(re.findall("Added|Already", summary.inner_text())) == 1
            console.get_button("Dismiss").click()


def test_a_reader_is_told_that_nothing_was_added(browser, node):
    with open_console(browser, node, READER_TOKEN) as console:
        console.page.goto("/#/")
        expect(console.get_button("Sign out")).to_be_visible()
        for _ in range(2):
            drop_files(console.page, {"a.dcm": b""})
            expect(console.page.get_by_text("only an administrator can add files")).to_be_visible()
            console.get_button("Dismiss").click()
