"""Loads the phrases that the extractors look for: those in vocabularies/, and a site's own."""

import hashlib
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from math import prod
from pathlib import Path
from string import ascii_lowercase
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from dicomnode.reports.model import OutcomeClass
from dicomnode.reports.tokens import PhraseMatcher, TokenizedText, fold_text
from retrieval.errors import InputError

EXTRACTION_VERSION = 2
"""Increment it when a change to the code alters what is extracted from a text."""

MAX_EXTENSION_BYTES = 2**20
MAX_PHRASE_WORDS = 12
MAX_PHRASE_FORMS = 2000  # of one phrase
MAX_TOTAL_FORMS = 200_000

_SHIPPED_FILES = ("common.toml", "radiology.toml", "pathology.toml", "diagnoses.toml")
_LOCATION_KEY = re.compile(r"\??[a-z ]{0,40}(/(left|right|both)?(/(upper|middle|lower|several))?)?")

type _Phrases = dict[str, list[str]]


class Diagnosis(Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of diagnoses.toml, which explains the fields. An extension may omit the class."""

    outcome_class: OutcomeClass | None = field(name="class", default=None)
    morphology: Annotated[str, Meta(pattern=r"^([89]\d{3}/[012369])?$")] = ""
    parent: str = ""
    site: str = ""
    role: Literal["", "generic", "denied", "negative", "inadequate", "atypical"] = ""
    by_site: dict[str, str] = {}
    phrases: list[str] = []
    qualifiers: list[str] = []


class _Section(Struct, forbid_unknown_fields=True):
    cues: _Phrases = {}
    headings: _Phrases = {}
    locations: _Phrases = {}
    findings: _Phrases = {}
    densities: _Phrases = {}


class _File(Struct, forbid_unknown_fields=True):
    spellings: _Phrases = {}
    words: _Phrases = {}
    cues: _Phrases = {}
    addenda: _Phrases = {}
    locations: _Phrases = {}
    radiology: _Section = field(default_factory=_Section)
    pathology: _Section = field(default_factory=_Section)
    diagnoses: dict[Annotated[str, Meta(min_length=1, max_length=60)], Diagnosis] = {}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A phrase's category is a cue's name, location, finding, density, diagnosis or qualifier."""

    version: str  # changes with the extractors and with any phrase
    spellings: Mapping[str, str]
    words: Mapping[str, frozenset[str]]
    diagnoses: Mapping[str, Diagnosis]
    anatomy: PhraseMatcher
    radiology: PhraseMatcher
    radiology_headings: PhraseMatcher
    pathology: PhraseMatcher
    pathology_headings: PhraseMatcher
    corrections: PhraseMatcher

    def tokenize(self, text: str) -> TokenizedText:
        return TokenizedText(text, self.spellings)

    def list_ancestors(self, term: str) -> list[str]:
        """Return the less specific terms of a diagnosis, its parent first."""
        ancestors: list[str] = []
        while (term := self.diagnoses[term].parent) and term not in ancestors:
            ancestors.append(term)
        return ancestors


def load_vocabulary(extension_path: Path | None = None) -> Vocabulary:
    """Return the shipped vocabulary, extended by a site's TOML file. InputError if invalid."""
    return parse_vocabulary(read_extension(extension_path) if extension_path else "")


def read_extension(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_EXTENSION_BYTES:
            raise InputError(f"the vocabulary {path} is over {MAX_EXTENSION_BYTES // 2**20} MB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"the vocabulary {path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"the vocabulary {path} is not UTF-8 text") from error


@lru_cache(maxsize=4)
def parse_vocabulary(extension_text: str = "") -> Vocabulary:
    """Return the shipped vocabulary, extended by TOML text whose phrases take precedence."""
    texts = [*_read_shipped_texts(), extension_text]
    *shipped, extension = files = [_parse_file(text) for text in texts]
    if unknown := _list_keys(extension) - {key for file in shipped for key in _list_keys(file)}:
        raise InputError(f"the vocabulary has the unknown key {min(unknown)}")
    spellings = {
        fold_text(variant): fold_text(word)
        for file in files
        for word, variants in file.spellings.items()
        for variant in variants
    }
    words: dict[str, frozenset[str]] = defaultdict(frozenset)
    for name, lines in (item for file in files for item in file.words.items()):
        words[name] |= {fold_text(word) for line in lines for word in line.split("|") if word}
    spellings = {v: w for w in sorted(words["typos"]) for v in _list_typos(w)} | spellings
    digest = hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
    matchers = (PhraseMatcher() for _ in range(6))
    vocabulary = Vocabulary(
        f"{EXTRACTION_VERSION}-{digest}", spellings, dict(words), _merge_diagnoses(files), *matchers
    )
    form_count = 0
    for matchers_of_table, category, table in (
        t for f in files for t in _list_tables(f, vocabulary)
    ):
        for key, phrase in ((key, phrase) for key, phrases in table.items() for phrase in phrases):
            meaning = (category, key) if category else (key, "")
            for form in _expand_phrase(phrase, spellings):
                if (form_count := form_count + 1) > MAX_TOTAL_FORMS:
                    raise InputError(f"the vocabulary has over {MAX_TOTAL_FORMS:,} phrase forms")
                for matcher in matchers_of_table:
                    matcher.add(form, *meaning)
                    if len(form[-1]) > 2:
                        matcher.add([*form[:-1], f"{form[-1]}s"], *meaning, is_derived=True)
    return vocabulary


def _list_typos(word: str) -> set[str]:
    """Return the spellings with one letter missing, added or changed, or two exchanged."""
    splits = [(word[:index], word[index:]) for index in range(len(word))]
    return {
        head + infix + tail[skipped:]
        for head, tail in splits
        for infix, skipped in [("", 1), (tail[1::-1], 2), *product(ascii_lowercase, (0, 1))]
    }


@cache
def _read_shipped_texts() -> list[str]:
    directory = Path(__file__).with_name("vocabularies")
    return [(directory / name).read_text("utf-8") for name in _SHIPPED_FILES]


def _parse_file(text: str) -> _File:
    try:
        file = msgspec.convert(tomllib.loads(text), _File)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"the vocabulary is invalid: {error}") from error
    for key in (*file.locations, *file.radiology.locations, *file.pathology.locations):
        if not _LOCATION_KEY.fullmatch(key):
            raise InputError(f"the vocabulary's location {key!r} is not site/side/lobe")
    return file


def _list_keys(file: _File) -> set[str]:
    """Return the keys that the code interprets, and to which an extension can therefore not add."""
    tables = {"words": file.words, "cues": file.cues, "addenda": file.addenda}
    for name, section in (("radiology", file.radiology), ("pathology", file.pathology)):
        tables[f"{name}.cues"] = file.cues | section.cues
        tables |= {f"{name}.headings": section.headings, f"{name}.densities": section.densities}
    return {f"{name}.{key}" for name, table in tables.items() for key in table}


def _merge_diagnoses(files: list[_File]) -> dict[str, Diagnosis]:
    diagnoses: dict[str, Diagnosis] = {}
    for term, entry in (item for file in files for item in file.diagnoses.items()):
        if term in diagnoses:
            stated = {name: value for name, value in msgspec.structs.asdict(entry).items() if value}
            entry = msgspec.structs.replace(diagnoses[term], **stated)
        if not entry.outcome_class:
            raise InputError(f"the vocabulary's diagnosis {term!r} has no class")
        diagnoses[term] = entry
    for term, entry in diagnoses.items():
        if unknown := {entry.parent, *entry.by_site.values()} - {"", *diagnoses}:
            raise InputError(f"the vocabulary's {term!r} names the unknown term {min(unknown)!r}")
    return diagnoses


def _list_tables(
    file: _File, vocabulary: Vocabulary
) -> Iterator[tuple[list[PhraseMatcher], str, _Phrases]]:
    """Yield each table with its matchers and category. Of two equal phrases, the later counts."""
    radiology, pathology = vocabulary.radiology, vocabulary.pathology
    yield [vocabulary.anatomy, radiology, pathology], "location", file.locations
    yield [vocabulary.anatomy, radiology, pathology], "", file.cues
    yield [vocabulary.corrections], "", file.addenda
    for matcher, headings, section in (
        (radiology, vocabulary.radiology_headings, file.radiology),
        (pathology, vocabulary.pathology_headings, file.pathology),
    ):
        yield [headings], "heading", section.headings
        yield [matcher], "location", section.locations
        yield [matcher], "density", section.densities
        yield [matcher], "finding", section.findings
        yield [matcher], "", section.cues
    yield [pathology], "qualifier", {term: d.qualifiers for term, d in file.diagnoses.items()}
    codes = {d.morphology: term for term, d in reversed(file.diagnoses.items()) if d.morphology}
    yield [pathology], "diagnosis", {term: [code] for code, term in codes.items()}
    yield [pathology], "diagnosis", {term: d.phrases for term, d in file.diagnoses.items()}


def _expand_phrase(phrase: str, spellings: Mapping[str, str]) -> list[list[str]]:
    """Return the token sequences that a phrase with alternatives and optional words stands for."""
    slots = []
    for slot in phrase.split():
        is_optional = len(slot) > 1 and slot.endswith("?")
        options = (slot[:-1] + "|" if is_optional else slot).split("|")
        slots.append([TokenizedText(option, spellings).words for option in options])
    is_too_long = sum(max(map(len, slot)) for slot in slots) > MAX_PHRASE_WORDS
    if is_too_long or prod(map(len, slots)) > MAX_PHRASE_FORMS:
        limits = f"{MAX_PHRASE_WORDS} words or {MAX_PHRASE_FORMS:,} forms"
        raise InputError(f"the vocabulary's phrase {phrase[:60]!r} has over {limits}")
    forms = ([word for words in choice for word in words] for choice in product(*slots))
    return [form for form in forms if form]
