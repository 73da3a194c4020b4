"""The single entry point for reports and patient merges, whether by MLLP or import."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import batched, chain, repeat

from dicomnode.indexing.patient_merges import receive_merge
from dicomnode.labels.linking import link_reports, link_studies
from dicomnode.reports.model import Report, ReportBatch
from dicomnode.storage import reports
from dicomnode.storage.job_queue import JOBS
from dicomnode.storage.report_links import Extraction, put_extraction
from dicomnode.storage.report_screening import exclude_confidential_report, is_report_banned
from dicomnode.storage.reports import StoredReport
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn

REPORTS_PER_COMMIT = 100


@dataclass
class ReportIntake:
    """Stores what `source` sends. `outcomes` counts "stored", "repeat", "excluded" and "merged"."""

    store: Store
    source: str
    outcomes: Counter[str] = field(default_factory=Counter)
    study_uids: set[str] = field(default_factory=set)  # of the patients concerned

    def receive_batch(
        self, batch: ReportBatch, extractions: Iterable[Extraction | None] = ()
    ) -> None:
        """On return, `batch` is durable and linked. Raises OSError if a write fails.

        `extractions` has, in the order of the reports, the findings that are known already.
        """
        store, pairs = (
            self.store,
            zip(batch.reports, chain(extractions, repeat(None)), strict=False),
        )
        for chunk in batched(pairs, REPORTS_PER_COMMIT, strict=False):
            size_bytes = sum(len(report.text) for report, _ in chunk)
            begin = store.write_batch if len(chunk) == REPORTS_PER_COMMIT else store.write
            with store.disk_guard.guard_write(size_bytes), begin() as txn:
                outcomes, stored = zip(*(self._store_report(txn, *p) for p in chunk), strict=True)
                added = [report for report in stored if report]
                self.study_uids |= link_reports(txn, added)
            self.outcomes.update(outcomes)
            report_ids = [report.id for report in added]
            store.audit.record(self.source, "report", reports=report_ids, **Counter(outcomes))
        for merge in batch.merges:
            with store.disk_guard.guard_write(0), store.write() as txn:
                study_uids = receive_merge(store, txn, merge, self.source)
                self.study_uids |= link_studies(txn, study_uids or ())
            self.outcomes[outcome := "excluded" if study_uids is None else "merged"] += 1
            store.audit.record(self.source, "merge", studies=study_uids or [], outcome=outcome)

    def get_counts(self) -> dict[str, int]:
        names = {
            "stored": "stored",
            "repeats": "repeat",
            "excluded": "excluded",
            "merges": "merged",
        }
        return {name: self.outcomes[outcome] for name, outcome in names.items()}

    def count_pending_jobs(self, txn: Txn) -> int:
        """Count the studies concerned whose lesions a link or a merge has yet to change."""
        kinds = "study", "tracking", "link"
        return sum(any(JOBS.has(txn, f"{kind} {uid}") for kind in kinds) for uid in self.study_uids)

    def _store_report(
        self, txn: Txn, report: Report, extraction: Extraction | None
    ) -> tuple[str, StoredReport | None]:
        if is_report_banned(txn, self.store.exclusions.load(), report):
            return "excluded", None
        if report.is_confidential:
            exclude_confidential_report(txn, self.store.exclusions, report)
        if reports.list_report_ids(txn, "digest", reports.compute_report_digest(report)):
            return "repeat", None
        stored = StoredReport(reports.allocate_report_id(txn), report, self.source)
        reports.put_report(txn, stored)
        if extraction:
            put_extraction(txn, stored.id, extraction)
        return "stored", stored
