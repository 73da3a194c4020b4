"""A running node with a million lesions, and their tracks and reports.

The rows are synthetic and written through the storage layer, since describing a million lesions
takes days: see `synthetic_catalogue` and `large_node`. The first run builds the node in the cache,
in about ten minutes. Later runs serve that directory, and add a few studies and answers to it.

A time is the median of distinct requests, from a client on the same machine. A similarity query
asks for ten hits for a stored lung lesion, and includes storing its answer durably. A C-FIND runs
from association to release. A command includes its start. The catalogue is read once beforehand,
so that it is in the page cache, as on a node that has enough memory, and numba's cache
is filled, as after the first start.
"""

import json
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from pydicom import Dataset, dcmread
from pydicom.uid import generate_uid

from benchmarks.copies import copy_series
from benchmarks.large_node import LargeNode, build_large_node
from benchmarks.measurement import Measurement, measure_median_seconds, measure_seconds
from benchmarks.node_client import find_similar, find_studies, read_memory_mb
from benchmarks.synthetic_catalogue import get_accession_number, get_patient_id
from dicomnode.node import Node
from dicomnode.search.engine import build_answer, rank_studies
from dicomnode.search.query import SimilarityQuery
from dicomnode.search.text_matching import compile_matching
from dicomnode.settings import load_settings
from dicomnode.storage.cases import list_study_lesions
from dicomnode.storage.patients import PatientIdentity
from dicomnode.synthetic.reports import build_report
from retrieval.index import warm_up
from tests.labels.hl7_messages import build_pathology, connect_mllp, format_pid
from tests.ports import find_free_port
from tests.web.servers import TOKEN

LESION_COUNT = 1_000_000
QUERY_COUNT = 9
FILTER_TARGET = "50 ms"
HTTP_FILTERS = {
    "no filter": {},
    "no filter, by COMB": {"method": "comb"},
    "unconfirmed detections too": {"unconfirmed": True},
    "an age that nobody has": {"age_min": 100},
    "an age that 2% have": {"age_min": 60, "age_max": 60},
    "the same, by COMB": {"age_min": 60, "age_max": 60, "method": "comb"},
    "an age that all have": {"age_min": 0},
    "sex": {"sex": "F"},
    "sex and one month": {"sex": "F", "date_from": "2015-03-01", "date_to": "2015-03-31"},
    "size": {"size_min": 10, "size_max": 11},
    "a site that cannot match": {"site": "liver"},
    "a known outcome": {"known_outcome": True},
    "a label that 1% have": {"label": "hamart*"},
    "part of a label that 0.01% have": {"label": "noid", "label_match": "contains"},
    "a word that all have": {"words": "lobe"},
    "four words": {"words": "spiculated upper lobe emphysema"},
    "a word that none has": {"words": "xyzoma"},
    "words, label, sex, age, size, date and outcome": {
        "words": "nodule",
        "label": "*a*",
        "sex": "M",
        "age_min": 50,
        "size_max": 25,
        "date_from": "2012-01-01",
        "known_outcome": True,
    },
}
DICOM_FILTERS = {
    "no filter": {},
    "one day": {"StudyDate": "20150302"},
    "part of a name": {"PatientName": "*kalo*"},
    "the end of an accession number": {"AccessionNumber": "*780"},
    "a description that none has": {"StudyDescription": "*head*"},
    "a label that 1% have": {"Label": "hamart*"},
    "a known outcome": {"KnownOutcome": "YES"},
}


def run_benchmark() -> Iterator[Measurement]:
    hl7_port = find_free_port()
    large = build_large_node(LESION_COUNT, f"[hl7]\nport = {hl7_port}")
    large.rng.bit_generator.state = np.random.PCG64().state  # a repeated answer needs no write
    yield from measure_start(large)
    try:
        yield from measure_filters(large)
        yield from measure_catalogue_queries(large)
        yield from measure_writes(large, hl7_port)
        yield from measure_commands(large)
        server = psutil.Process(large.node.process.pid)
        worker_mb = sum(read_memory_mb(worker, "RssAnon") for worker in server.children())
        own_mb, mapped_mb = (read_memory_mb(server, field) for field in ("RssAnon", "RssFile"))
        memory = (
            f"listener {own_mb:.0f} MB and {mapped_mb:.0f} MB mapped; workers {worker_mb:.0f} MB"
        )
    finally:
        stop_s = measure_seconds(large.node.stop)
    yield Measurement("Stopping, and the memory before it", stop_s, note=memory)


def measure_start(large: LargeNode) -> Iterator[Measurement]:
    node = large.node
    with node.open_store() as store, store.read() as txn:
        sizes = []
        for name, database in (("catalogue", store.records), ("trees", store.trees)):
            counts = txn.stat(database)
            page_count = sum(counts[f"{kind}_pages"] for kind in ("branch", "leaf", "overflow"))
            sizes.append(f"{name} {page_count * counts['psize'] / 1e9:.1f} GB")
        with (store.directory / "catalogue" / "data.mdb").open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
            sizes.append(f"file {file.tell() / 1e9:.1f} GB")
    warm_up()
    compile_matching()
    status = node.get_status()
    sizes += (
        f"{status[name]:,} {name}" for name in ("lesions", "detections", "studies", "reports")
    )
    start_s = measure_seconds(lambda: node.start().run_dcmtk("echoscu"))
    yield Measurement("`serve` to first echo", start_s, target="2 s", note=", ".join(sizes))
    first_s = measure_seconds(partial(find_similar, node, *large.sample_studies(1), Label="ham*"))
    yield Measurement("A filtered similarity C-FIND at that very moment", first_s)
    _wait_until_idle(large)


def measure_filters(large: LargeNode) -> Iterator[Measurement]:
    def measure(name: str, search: Callable[[str], object]) -> Measurement:
        times = [measure_seconds(partial(search, uid)) for uid in large.sample_studies(QUERY_COUNT)]
        note = f"slowest {1000 * max(times):.0f} ms"
        return Measurement(name, statistics.median(times), target=FILTER_TARGET, note=note)

    with large.node.create_client(TOKEN) as web:

        def get_similar(keys: dict[str, object], uid: str) -> None:
            web.get("/api/similar", params={"to": uid, **keys}).raise_for_status()

        for name, keys in HTTP_FILTERS.items():
            yield measure(f"`/api/similar`: {name}", partial(get_similar, keys))
        with _exclude_patients(large, range(0, large.patient_count, 4)):
            yield measure(
                "`/api/similar`: half of the lung patients excluded", partial(get_similar, {})
            )
    for name, keys in DICOM_FILTERS.items():
        yield measure(f"Similarity C-FIND: {name}", partial(find_similar, large.node, **keys))
    with Node(load_settings(large.node.config)) as node:

        def search_as_rule(uid: str) -> None:
            with node.store.read() as txn:
                query, entry = (
                    SimilarityQuery(uid, known_outcome=True),
                    list_study_lesions(txn, uid)[0],
                )
                build_answer(node.store, txn, rank_studies(node, txn, query, entry, None, 0.9))

        yield measure("A rule's search: close, with a known outcome", search_as_rule)


def measure_catalogue_queries(large: LargeNode) -> Iterator[Measurement]:
    numbers = large.sample_patients(QUERY_COUNT)
    for name, keyword, keys in (
        ("accession number", "AccessionNumber", map(get_accession_number, numbers)),
        ("patient ID", "PatientID", map(get_patient_id, numbers)),
        ("one day", "StudyDate", (f"2015030{day}" for day in range(1, 6))),
        ("the start of a name", "PatientName", ("kalomi*", "bedafu*", "tirosa*")),
        ("any part of a name", "PatientName", ("*alomi*", "*edafu*", "*irosa*")),
    ):
        seconds = measure_median_seconds(partial(find_studies, large.node, keyword), keys)
        yield Measurement(f"Study C-FIND by {name}", seconds)
    with large.node.create_client(TOKEN) as web:
        for path in (
            *(f"/api/cases?words={words}" for words in ("lobe", "spiculated+emphysema", "xyzoma")),
            "/api/studies",
            *(f"/api/studies?q={text}" for text in ("kalomi", "adenocarcinoma", "nodule")),
            f"/api/studies/{large.sample_studies(1)[0]}",
            "/dicom-web/studies?limit=100",
            f"/dicom-web/studies?PatientID={get_patient_id(numbers[0])}",
            *("/api/admin", "/api/review/reports", "/api/detections", "/metrics"),
        ):
            seconds = measure_median_seconds(lambda p: web.get(p).raise_for_status(), [path] * 3)
            yield Measurement(f"`GET {path[:50]}`", seconds)


def measure_writes(large: LargeNode, hl7_port: int) -> Iterator[Measurement]:
    node, image_count = large.node, 100
    with TemporaryDirectory() as name:
        directory = Path(name)
        copy_series("ct/nlst-sybil/ct", directory, generate_uid(), image_count, decompress=True)
        store_s = measure_seconds(partial(node.send, directory))
        yield Measurement("C-STORE of a 512² CT image", store_s / image_count)
        images = [dcmread(path, stop_before_pixels=True) for path in directory.iterdir()]
    _wait_until_idle(large)

    def send_and_search(mark: Dataset) -> None:
        node.send([mark])
        assert find_similar(node, mark.SOPInstanceUID)

    marks = [build_report(images, large.sample_box(15, height_mm)) for height_mm in (-60, 0, 60)]
    mark_s = measure_median_seconds(send_and_search, marks)
    yield Measurement("A new mark, from its C-STORE to its ranked hits", mark_s)
    with connect_mllp(hl7_port) as client:

        def send_report(number: int) -> None:
            pid, text = format_pid(get_patient_id(number)), "Lung, biopsy: Adenocarcinoma."
            message = build_pathology(pid, "20240201", text, number=generate_uid())
            assert client.send_message(message)["MSA"][1] == "AA"

        report_s = measure_median_seconds(send_report, large.sample_patients(QUERY_COUNT))
    yield Measurement("An HL7 pathology report, to its ACK", report_s)
    _wait_until_idle(large)


def measure_commands(large: LargeNode) -> Iterator[Measurement]:
    [uid], [number] = large.sample_studies(1), large.sample_patients(1)
    lesions = large.node.run_command("lesions", "--study", uid, "--json").stdout
    lesion_uid = json.loads(lesions)["lesions"][0]["uid"]
    labels = large.node.directory / "labels.csv"
    rows = (f"{get_accession_number(n)},Granuloma\n" for n in set(large.sample_patients(1000)))
    labels.write_text(f"accession,diagnosis\n{''.join(rows)}")
    for name, *arguments in (
        ("`status`", "status"),
        ("`lesions` of a study", "lesions", "--study", uid),
        ("`tracks show`", "tracks", "show", lesion_uid),
        ("`similar`", "similar", uid),
        ("`similar`, by part of a name", "similar", uid, "--where", "PatientName=*kalo*"),
        ("`find`", "find", "spiculated"),
        ("`label` of 1,000 rows", "label", labels),
        ("`exclude add`", "exclude", "add", "--patient", get_patient_id(number)),
        ("`exclude remove`", "exclude", "remove", "--patient", get_patient_id(number)),
    ):
        yield Measurement(name, measure_seconds(partial(large.node.run_command, *arguments)))


@contextmanager
def _exclude_patients(large: LargeNode, numbers: Iterable[int]) -> Iterator[None]:
    with large.node.open_store() as store:
        with store.exclusions.edit() as exclusions:
            for identity in map(PatientIdentity, map(get_patient_id, numbers)):
                exclusions.add(exclusions.create_entry(identity, "never-hit", "sync"))
        try:
            yield
        finally:
            with store.exclusions.edit() as exclusions:
                exclusions.remove(list(exclusions.entries))


def _wait_until_idle(large: LargeNode) -> None:
    large.node.wait_until_idle()
    server = psutil.Process(large.node.process.pid)
    while any(p.cpu_percent(interval=0.2) > 10 for p in (server, *server.children())):
        pass
