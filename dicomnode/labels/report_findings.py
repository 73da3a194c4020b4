"""The mentions and specimens of a stored report, each as a link that has no lesion yet."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from dicomnode.models import Outcome, OutcomeBasis
from dicomnode.reports.model import Mention, Report, Specimen
from dicomnode.storage import report_links
from dicomnode.storage.report_links import Extraction, Link
from dicomnode.storage.reports import VOCABULARY, StoredReport, get_vocabulary, set_vocabulary
from dicomnode.storage.tables import Txn

if TYPE_CHECKING:
    from dicomnode.reports.vocabulary import Vocabulary

MAX_FINDINGS = 200  # of one report


def list_findings(txn: Txn, stored: StoredReport) -> list[Link]:
    """Return the report's links, unmatched. Its text is read once for each vocabulary."""
    vocabulary = get_vocabulary(txn)
    if (extraction := report_links.get_extraction(txn, stored.id, vocabulary.version)) is None:
        extraction = extract_findings(stored.report, vocabulary, stored.is_label)
        report_links.put_extraction(txn, stored.id, extraction)
    if not VOCABULARY.has(txn, "version"):
        set_vocabulary(txn, "version", vocabulary.version)
    occurrences: Counter[str] = Counter()

    def create_key(*values: object) -> str:
        """A key omits wording and diagnosis, so a decision survives their correction."""
        occurrences[text := repr(values)] += 1
        return hashlib.sha256(f"{text} {occurrences[text]}".encode()).hexdigest()[:12]

    links = [
        Link(stored.id, create_key(m.site, m.side, m.lobe, m.size_mm, m.images), mention=m)
        for m in extraction.mentions
    ]
    return links + [
        Link(stored.id, create_key(s.label, s.site, s.side, s.lobe), specimen=s)
        for s in extraction.specimens
    ]


def create_outcome(stored: StoredReport, specimen: Specimen) -> Outcome:
    """The diagnosis of a label that the vocabulary lacks has no term, and keeps its words."""
    if not specimen.term:
        return Outcome(specimen.text, "indeterminate", "manual", is_coded=False)
    basis: OutcomeBasis = "manual" if stored.is_label else "pathology"
    return Outcome(specimen.term, specimen.outcome_class, basis, specimen.morphology)


def extract_findings(report: Report, vocabulary: Vocabulary, is_label: bool = False) -> Extraction:
    """Read the text of `report`. With `is_label`, it is one typed diagnosis."""
    from dicomnode.reports import anatomy, pathology, radiology  # slow to import

    if report.kind == "radiology":
        mentions = radiology.extract_mentions(report.text, vocabulary)
        single = [part for mention in mentions for part in _split_by_image(mention)]
        return Extraction(vocabulary.version, mentions=tuple(single[:MAX_FINDINGS]))
    if is_label:
        coded = pathology.parse_diagnosis(report.text, vocabulary) or Specimen("", "indeterminate")
        site, side, lobe = anatomy.parse_location(report.specimen_source, vocabulary)
        specimen = replace(coded, site=site, side=side, lobe=lobe, is_ancillary=False)
        return Extraction(vocabulary.version, specimens=(replace(specimen, text=report.text),))
    specimens = pathology.extract_specimens(report.text, vocabulary, report.specimen_source)
    relevant = [s for s in specimens if not s.is_ancillary or s.outcome_class == "malignant"]
    return Extraction(vocabulary.version, specimens=tuple(relevant[:MAX_FINDINGS]))


def _split_by_image(mention: Mention) -> Iterator[Mention]:
    """Each image that a sentence cites for several lesions shows one of them, of any size."""
    if mention.is_multiple and len(mention.images) > 1:
        yield from (replace(mention, images=(image,), size_mm=None) for image in mention.images)
    else:
        yield mention
