"""A catalogue of studies with given lesions and detections, without pixels or a pipeline."""

from dataclasses import dataclass

from msgspec import structs

from dicomnode.imaging.model import ImageReference, SeriesAssembly, Slice, Stack
from dicomnode.indexing.report_intake import ReportIntake
from dicomnode.indexing.report_jobs import link_study
from dicomnode.labels.outcomes import get_outcome
from dicomnode.models import LesionCase
from dicomnode.reports.hl7_reader import read_hl7_message
from dicomnode.storage import cases, catalogue, job_queue, report_links
from dicomnode.storage.catalogue import Instance, Series, Study
from dicomnode.storage.detections import DETECTIONS, Detection, StudyDetections
from dicomnode.storage.stored_marks import list_stored_marks
from dicomnode.storage.study_results import DescribedCase, replace_cases
from retrieval.geometry import Box

SLICE_COUNT, SLICE_MM = 40, 2.5
SERIES_NUMBER = 4


@dataclass(frozen=True)
class Nodule:
    """Image `n` of the series lies at z = -n * SLICE_MM. A `score` makes it a detection."""

    image: int = 20
    size_mm: float = 12
    side: str = "right"
    lobe: str = "upper"
    site: str = "lung"
    score: float | None = None
    tracking_uid: str = ""
    y_mm: float = 0

    @property
    def box(self):
        centre = (-60 if self.side == "right" else 60, self.y_mm, -self.image * SLICE_MM)
        return Box(centre, centre).padded(self.size_mm / 2)


class CatalogueBuilder:
    def __init__(self, store):
        self.store, self._nodules_by_study = store, {}

    def add_study(self, uid, *nodules, patient_id="P1", date="20240101", first_number=1, **more):
        """Its accession number is "A" and `uid`. `more` holds further attributes, by keyword."""
        attributes = {"PatientID": patient_id, "StudyDate": date, "AccessionNumber": f"A{uid}"}
        attributes |= {"StudyInstanceUID": uid, **more}
        series_uid, slices = f"{uid}.1", []
        with self.store.write() as txn:
            for index in reversed(range(SLICE_COUNT)):
                image = ImageReference(series_uid, "CT", f"{series_uid}.{index}")
                slices.append(Slice(image, (0, 0, -(index + 1) * SLICE_MM), 1, 0))
                numbers = {"InstanceNumber": str(index + first_number)}
                fields = image.sop_instance_uid, "CT", series_uid, uid, "", "", 0, "", "PACS"
                series = Series(series_uid, uid, {"SeriesNumber": str(SERIES_NUMBER)})
                series = catalogue.SERIES.get(txn, series_uid) or series
                study = catalogue.STUDIES.get(txn, uid) or Study(uid, attributes, True)
                catalogue.put_instance(txn, Instance(*fields, numbers), series, study)
            geometry = 8, 8, (1, 0, 0, 0, 1, 0), (1, 1), tuple(slices)
            assembly = SeriesAssembly((Stack(uid, series_uid, 0, "", "CT", *geometry),), ())
            cases.ASSEMBLED_SERIES.put(txn, series_uid, cases.AssembledSeries("", assembly))
            detections = tuple(
                Detection(series_uid, 0, n.box, n.score, n.score >= 0.5, n.site, n.side, n.lobe)
                for n in nodules
                if n.score is not None
            )
            DETECTIONS.put(txn, uid, StudyDetections("", "", detections))
            job_queue.enqueue_job(txn, "study", uid)
        self._nodules_by_study[uid] = nodules
        self.run_jobs()

    def receive(self, *messages):
        intake = ReportIntake(self.store, "RIS")
        for message in messages:
            intake.receive_batch(read_hl7_message(message))
            self.run_jobs()
        return intake.outcomes

    def run_jobs(self):
        """Stand in for the pipeline. A stored mark confirms the nodule that has its box."""
        with self.store.write() as txn:
            while job := job_queue.find_next_job(txn, ()):
                job_queue.finish_job(txn, job)
                if job.kind == "study":
                    self._index_lesions(txn, job.subject)
                if job.kind in ("study", "link"):  # a tracking job would need pixels
                    link_study(txn, job.subject)

    def _index_lesions(self, txn, uid):
        described = []
        for nodule in self._nodules_by_study[uid]:
            mark_uids = [m.uid for m in list_stored_marks(txn, uid) if m.box == nodule.box]
            if nodule.score is None or mark_uids:
                images = (ImageReference(f"{uid}.1", "CT", f"{uid}.1.{nodule.image - 1}"),)
                location = (
                    nodule.box.centre,
                    images,
                    nodule.box,
                    nodule.site,
                    nodule.side,
                    nodule.lobe,
                )
                source = "reader" if nodule.score is None else "report"
                case = LesionCase(uid, f"{uid}.1", 0, *location, source)
                uids = tuple(filter(None, (*mark_uids, nodule.tracking_uid)))
                described.append(DescribedCase(cases.IndexedCase(case, repr(nodule), uids), {}))
        old = cases.get_study_case_ids(txn, uid)
        lesion_ids = replace_cases(txn, {}, old.lesions, described)
        cases.STUDY_CASE_IDS.put(txn, uid, structs.replace(old, lesions=lesion_ids))

    def get_terms(self, uid):
        """Return the outcome's term, or None, by the image number of each confirmed lesion."""
        with self.store.read() as txn:
            outcomes = {
                round(-entry.case.centre[2] / SLICE_MM): get_outcome(txn, entry)
                for entry in cases.list_study_lesions(txn, uid)
            }
        return {image: outcome and outcome.term for image, outcome in outcomes.items()}

    def list_review_links(self):
        with self.store.read() as txn:
            links = [link for row in report_links.LINKS.values(txn) for link in row]
            queued = [link for link in links if link.state == "review"]
            assert len(queued) == report_links.REVIEW_QUEUE.count(txn)
        return queued

    def get_patient_id(self, uid):
        with self.store.read() as txn:
            return catalogue.STUDIES.require(txn, uid).patient[0]
