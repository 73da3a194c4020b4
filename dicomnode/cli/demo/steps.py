"""The demo's steps. Each calls the node as a hospital's systems do, and prints what came of it."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlencode

from pydicom import Dataset

from dicomnode.cli.answers import save_answer_objects
from dicomnode.cli.demo.client import DemoClient
from dicomnode.cli.environment import get_local_actor
from dicomnode.cli.output import format_count, print_line, print_lines, print_table, show_progress
from dicomnode.cli.session import wait_with_progress
from dicomnode.labels.label_file import import_label_file
from dicomnode.maintenance.status import get_status
from dicomnode.models import DISCLAIMER, Answer, Hit
from dicomnode.rendering import track_wording, wording
from dicomnode.search.answer_objects import render_contact_sheet
from dicomnode.search.lesions import iterate_lesions
from dicomnode.service import Service
from dicomnode.storage.answers import ANSWERS
from dicomnode.storage.job_queue import count_awaited_jobs
from dicomnode.synthetic.archive import TUMOURS, SyntheticCase, Tumour, generate_petct_case
from dicomnode.synthetic.histories import HISTORIES, QUERY_HISTORY, SyntheticScan
from dicomnode.synthetic.reports import build_report
from retrieval.progress import track_items

_HIT_COUNT = 5
_INDENT = "   "
_ARCHIVED_TUMOURS = {51: TUMOURS[0], 52: TUMOURS[2], 53: TUMOURS[3]}  # by case number
_QUERY_NUMBER, _QUERY_TUMOUR = 54, Tumour("right upper lobe", (-75, 17, 43), 32, 12)


def run_demo(service: Service, output_directory: Path) -> Answer:
    """Run the steps, save their answers in `output_directory`, and return the line's answer."""
    demo = _Demo(service, output_directory)
    *priors, query_scan = QUERY_HISTORY.list_scans()
    scans = [*(scan for history in HISTORIES for scan in history.list_scans()), *priors]
    petcts = demo.send_archive(scans)
    demo.send_radiology_reports(scans)
    demo.send_pathology_reports(petcts)
    demo.query_petct()
    return demo.query_line(query_scan)


def format_console_route(answer: Answer) -> str:
    """Return the console's route to the query's study, with the first hit open beside it."""
    query = urlencode({"count": _HIT_COUNT, "hit": answer.hits[0].case.study_uid})
    return f"/study/{answer.query.study_uid}?{query}"


class _Demo:
    def __init__(self, service: Service, output_directory: Path) -> None:
        self._node, self._pipeline = service.node, service.pipeline
        self._client, self._output_directory = DemoClient(service), output_directory

    def send_archive(self, scans: Sequence[SyntheticScan]) -> list[SyntheticCase]:
        """Send `scans` and the archive's PET-CTs, and return the latter."""
        counts = f"{len(scans)} chest CTs and {len(_ARCHIVED_TUMOURS)} PET-CTs"
        print_line(f"1. A synthetic archive with no marks arrives by C-STORE: {counts}.")
        petcts = []
        with show_progress(transient=True, terminal_only=True) as progress:
            for scan in track_items(scans, "Sending CTs", progress):
                self._client.send_datasets(scan.generate_images())
            for number, tumour in track_items(
                _ARCHIVED_TUMOURS.items(), "Sending PET-CTs", progress
            ):
                petcts.append(generate_petct_case(number, tumour))
                self._client.send_datasets(petcts[-1].datasets)
        self._wait_for_jobs("Detecting")
        self._print_lesion_counts()
        return petcts

    def send_radiology_reports(self, scans: Sequence[SyntheticScan]) -> None:
        _print_step(f"2. {len(scans)} radiology reports arrive by HL7, and confirm detections.")
        _print_details(f'"{scans[0].finding_text}"')
        self._client.send_messages(scan.build_radiology_message() for scan in scans)
        self._wait_for_jobs("Linking and tracking")
        self._print_lesion_counts()

    def send_pathology_reports(self, petcts: Iterable[SyntheticCase]) -> None:
        histories = [history for history in HISTORIES if history.diagnosis]
        _print_step(f"3. {len(histories)} pathology reports arrive by HL7, and give outcomes.")
        _print_details(f'"{histories[0].pathology_text}"')
        self._client.send_messages(history.build_pathology_message() for history in histories)
        self._wait_for_jobs("Linking")
        by_track = {row["track"]: row["outcome"] for row in iterate_lesions(self._node.store)}
        counts = Counter((row["class"], row["basis"]) for row in by_track.values() if row)
        parts = (f"{count} {name} by {basis}" for (name, basis), count in sorted(counts.items()))
        _print_details(f"Outcomes: {', '.join(parts) or 'none'}.")
        self._import_labels(petcts)

    def query_petct(self) -> None:
        _print_step(f"4. A new PET-CT needs no mark. Its tumour: {_QUERY_TUMOUR.location}.")
        petct = generate_petct_case(_QUERY_NUMBER, _QUERY_TUMOUR)
        answer = self._query(petct.datasets, petct.study.uid)
        _print_hits(answer)
        self._save_answer(answer, "petct")

    def query_line(self, scan: SyntheticScan) -> Answer:
        _print_step("5. On a new CT, a reader draws one line across a nodule, and saves it.")
        images = scan.generate_images()
        mark = build_report(images, scan.box, finding="", site="", as_line=True)
        answer = self._query([*images, mark], mark.SOPInstanceUID)
        facts = ", ".join(wording.list_fact_lines(answer.query))
        comparison = track_wording.format_answer_comparison(answer)
        _print_details(f"{facts}.", *comparison.replace("): ", "):\n").splitlines())
        _print_hits(answer)
        _print_details(wording.format_outcome_counts(answer), DISCLAIMER)
        self._save_answer(answer, "lesion")
        return answer

    def _import_labels(self, petcts: Iterable[SyntheticCase]) -> None:
        """Label the PET-CTs as `dicomnode label` does: their hits show a study's diagnosis."""
        path = self._output_directory / "petct-labels.csv"
        with path.open("w", newline="") as file:
            rows = [(case.study.accession, case.finding) for case in petcts]
            csv.writer(file).writerows([("accession", "diagnosis"), *rows])
        import_label_file(self._node.store, path, get_local_actor(), dry_run=False)
        _print_details(f"The PET-CTs take their labels from {path.name}.")

    def _query(self, datasets: Iterable[Dataset], uid: str) -> Answer:
        self._client.send_datasets(datasets)
        self._wait_for_jobs("Indexing")
        kos_uid = self._client.find_similar(uid, _HIT_COUNT)
        with self._node.store.read() as txn:
            return ANSWERS.require(txn, kos_uid).answer

    def _save_answer(self, answer: Answer, name: str) -> None:
        save_answer_objects(self._node, answer, self._output_directory / name)
        picture = self._output_directory / f"{name}.png"
        picture.write_bytes(render_contact_sheet(self._node, answer))
        _print_details(f"Cards: {picture}, and as DICOM in {name}/")

    def _wait_for_jobs(self, title: str) -> None:
        wait_with_progress(self._node, self._pipeline, title, count_awaited_jobs, transient=True)

    def _print_lesion_counts(self) -> None:
        status = get_status(self._node.store)
        lesions = format_count(status.lesions, "confirmed lesion")
        detections = format_count(status.detections, "unconfirmed detection")
        _print_details(f"The node holds {lesions} and {detections}.")


def _print_step(heading: str) -> None:
    print_lines(["", heading])


def _print_details(*lines: str) -> None:
    print_lines(filter(None, lines), _INDENT)


def _print_hits(answer: Answer) -> None:
    header = "Rank", "Measure", "Closeness", "Similar case, by C-FIND"
    print_table(header, map(_format_hit, answer.hits), _INDENT)


def _format_hit(hit: Hit) -> tuple[object, ...]:
    result = wording.format_outcome(hit.outcome) if hit.outcome else wording.format_label(hit.label)
    closeness = wording.format_closeness(hit).removesuffix(" in appearance")
    return hit.rank, wording.format_measurements(hit.case), closeness, result
