"""Accuracy and CPU time of report extraction. Run it as `python -m benchmarks.reports`.

A TCGA report's ground truth is its cohort's histology. A correct but less specific term, such as
"Renal cell carcinoma", counts as neither right nor wrong. All other ground truth is model-labelled.
Image references are scored in PARROT's reports and their translations, and in synthetic sentences.
"""

import csv
import hashlib
import re
import time
import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from dicomnode.reports.pathology import extract_specimens, select_primary_specimen
from dicomnode.reports.radiology import extract_mentions
from dicomnode.reports.vocabulary import load_vocabulary
from tests.prerequisites import DATA_DIRECTORY

HISTOLOGY_BY_COHORT = {
    "LUAD": "adenocarcinoma",
    "LUSC": "squamous cell carcinoma",
    "LIHC": "hepatocellular carcinoma",
    "CHOL": "^(metastatic )?cholangiocarcinoma",
    "KIRC": "clear cell renal cell carcinoma",
    "KIRP": "papillary renal cell carcinoma",
    "KICH": "chromophobe renal cell carcinoma",
}
TEST_FOLD = 0


def read_rows(name: str) -> list[dict[str, str]]:
    with (DATA_DIRECTORY / "reports" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def judge_histology(row: dict[str, str]) -> str:
    """A term that is true of the cohort but less specific is neither right nor wrong."""
    vocabulary = load_vocabulary()
    specimen = select_primary_specimen(extract_specimens(row["text"], vocabulary))
    if specimen is None or specimen.outcome_class == "indeterminate":
        return "none"
    pattern, term = HISTOLOGY_BY_COHORT[row["project"]], specimen.term.lower()
    if re.search(pattern, term):
        return "right"
    cohort_term = next(name for name in vocabulary.diagnoses if re.search(pattern, name.lower()))
    broader = {name.lower() for name in vocabulary.list_ancestors(cohort_term)}
    is_broader = term.removeprefix("metastatic ").removeprefix("unclassified ") in broader
    return "less specific" if is_broader else "wrong"


def print_histology() -> None:
    rows = read_rows("pathology.csv")
    digests = (hashlib.sha256(row["id"][:12].encode()).hexdigest() for row in rows)
    unseen = [
        row for row, digest in zip(rows, digests, strict=True) if int(digest, 16) % 5 == TEST_FOLD
    ]
    for name, subset in ((f"patient fold {TEST_FOLD}", unseen), ("all", rows)):
        print(f"TCGA, {name}: {len(subset)} reports, {dict(Counter(map(judge_histology, subset)))}")


def print_benign_classes(cases: dict[str, list[str]]) -> None:
    for expected in ("benign", "indeterminate"):
        specimens = (extract_specimens(text, load_vocabulary()) for text in cases[expected])
        classes = Counter(s and s.outcome_class for s in map(select_primary_specimen, specimens))
        print(f"Invented {expected} reports: {len(cases[expected])}, read as {dict(classes)}")


def print_citations(name: str, cases: Sequence[tuple[str, str]]) -> None:
    found_count = expected_count = right_count = 0
    for text, images in cases:
        mentions = extract_mentions(text, load_vocabulary())
        found = {f"{i.series or ''}:{i.image}" for mention in mentions for i in mention.images}
        found_count += len(found)
        expected_count += len(images.split())
        right_count += len(found.intersection(images.split()))
    print(f"Image references, {name}: {right_count} of {expected_count}, in {found_count} found")


def print_cpu_time(name: str, extract: Callable[..., object]) -> None:
    texts, vocabulary = [row["text"] for row in read_rows(name)], load_vocabulary()
    start = time.process_time()
    for text in texts:
        extract(text, vocabulary)
    milliseconds = 1000 * (time.process_time() - start) / len(texts)
    mean_length = sum(map(len, texts)) // len(texts)
    print(f"{name}: {milliseconds:.1f} ms per report of {mean_length} characters")


def main() -> None:
    cases = tomllib.loads(Path(__file__).with_name("report_cases.toml").read_text("utf-8"))
    print_histology()
    print_benign_classes(cases)
    print_citations("invented", list(cases["citations"].items()))
    for name in ("radiology.csv", "radiology-translated.csv"):
        rows = (row for row in read_rows(name) if row["source"].startswith("parrot"))
        labels = cases["parrot_citations"]
        print_citations(name, [(r["text"], labels.get(r["id"].split("-")[1], "")) for r in rows])
    print_cpu_time("pathology.csv", extract_specimens)
    print_cpu_time("radiology-translated.csv", extract_mentions)


if __name__ == "__main__":
    main()
