"""The word index of the reports that are linked to each lesion.

It is an inverted index, with one bitmap for each word's hash and each segment of case IDs. No word
is stored, and no hash outlives the last lesion that has it.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple
from zlib import crc32

import numpy as np
from msgspec import Struct

from dicomnode.storage.cases import get_id_count
from dicomnode.storage.columns import BLOCK_SIZE, IdMaskArray, NumberColumn
from dicomnode.storage.tables import BaseTable, SecondaryIndex, Table, Txn

SEGMENT_SIZE = 2048  # case IDs, so that a position in a bitmap fits one byte
_SEGMENT_BYTES = SEGMENT_SIZE // 8
_OWN_PREFIX = "="  # of a word in the lesion's own sentences
_TIE_BREAK_RANGE = 1 << 24  # a sort key is then exact in a float64
_FIRST_PAGE_SIZE = 256


class IndexedLesion(Struct, frozen=True, array_like=True):
    case_id: int
    hashes: bytes  # of its words, as uint32
    report_ids: tuple[int, ...]
    digest: str


class LesionWords(NamedTuple):
    """`list_words` returns the words of the lesion's own sentences, and those of their reports."""

    report_ids: tuple[int, ...]
    study_date: str
    digest: str  # of all that the words depend on
    list_words: Callable[[], tuple[set[str], set[str]]]
    content_digest: str = ""  # of the lesion's pixels


class _BitmapTable(BaseTable):
    """A row is the count of a bitmap's leading zero bytes, and then its bytes up to the last 1."""

    def decode(self, stored: bytes | memoryview) -> int:
        return int.from_bytes(stored[1:], "little") << 8 * stored[0]

    def get_bitmap(self, txn: Txn, segment: int, word_hash: int) -> int:
        stored = txn.get(b"%b%06x%08x" % (self._prefix, segment, word_hash))
        return self.decode(stored) if stored else 0

    def toggle_bits(self, txn: Txn, segment: int, word_hash: int, bits: int) -> None:
        key = b"%b%06x%08x" % (self._prefix, segment, word_hash)
        if bitmap := self.get_bitmap(txn, segment, word_hash) ^ bits:
            content = bitmap.to_bytes((bitmap.bit_length() + 7) // 8, "little")
            trimmed = content.lstrip(b"\0")
            txn.put(key, bytes([len(content) - len(trimmed)]) + trimmed)
        else:
            txn.delete(key)


WORD_BITMAPS = _BitmapTable("word-bitmaps", rebuild="clear", erase="custom")
# The study's date, and then a hash of its UID and the lesion, so that arrival order has no effect.
WORD_SORT_KEYS = NumberColumn("word-sort-key")
# By study.
WORD_LESIONS = Table("word-lesions", tuple[IndexedLesion, ...], rebuild="clear", erase="custom")
WORD_STUDIES_BY_REPORT = SecondaryIndex("report-word-studies", rebuild="clear", erase="custom")


def set_words(txn: Txn, words_by_study: Mapping[str, Mapping[int, LesionWords]]) -> None:
    """Replace what is indexed for these studies' lesions. An unchanged lesion costs nothing."""
    update = _IndexUpdate(txn)
    for study_uid, words_by_case in words_by_study.items():
        before = {lesion.case_id: lesion for lesion in WORD_LESIONS.get(txn, study_uid) or ()}
        after = []
        for case_id, words in sorted(words_by_case.items()):
            if (lesion := before.get(case_id)) is None or lesion.digest != words.digest:
                own, context = words.list_words()
                hashes = _hash_words([*own, *context, *(_OWN_PREFIX + word for word in own)])
                packed = array("I", sorted(hashes)).tobytes()
                lesion = IndexedLesion(case_id, packed, words.report_ids, words.digest)
                update.set_sort_key(case_id, _compute_sort_key(study_uid, words))
            after.append(lesion)
        update.replace_lesions(study_uid, before.values(), after)
    update.write()


def remove_study_words(txn: Txn, study_uid: str) -> None:
    set_words(txn, {study_uid: {}})


def remove_report_words(txn: Txn, report_id: int) -> list[str]:
    """Remove the lesions that have words of a report. Return their studies, to be linked again."""
    study_uids, update = WORD_STUDIES_BY_REPORT.list_members(txn, str(report_id)), _IndexUpdate(txn)
    for study_uid in study_uids:
        lesions = WORD_LESIONS.get(txn, study_uid) or ()
        kept = [lesion for lesion in lesions if report_id not in lesion.report_ids]
        update.replace_lesions(study_uid, lesions, kept)
    update.write()
    return study_uids


def build_word_mask(txn: Txn, words: Iterable[str]) -> IdMaskArray:
    """Return the lesions that have all `words`."""
    hashes, id_count, segments = _hash_words(words), get_id_count(txn), []
    for segment in range(-(-id_count // SEGMENT_SIZE)):
        bitmap = (1 << SEGMENT_SIZE) - 1
        for word_hash in hashes:
            if not (bitmap := bitmap & WORD_BITMAPS.get_bitmap(txn, segment, word_hash)):
                break
        segments.append(bitmap.to_bytes(_SEGMENT_BYTES, "little"))
    packed = np.frombuffer(b"".join(segments), np.uint8)
    return np.unpackbits(packed, count=id_count, bitorder="little").view(bool)


def iterate_case_ids(txn: Txn, words: Collection[str]) -> Iterator[int]:
    """Yield the lesions that have all `words`: first in their own sentences, then the newest."""
    has_words = build_word_mask(txn, words)
    if not has_words.any():
        return
    is_own = build_word_mask(txn, (_OWN_PREFIX + word for word in words))
    sort_keys = WORD_SORT_KEYS.read_values(txn, len(has_words))
    for group in (has_words & is_own, has_words & ~is_own):
        case_ids, page_size = np.flatnonzero(group), _FIRST_PAGE_SIZE
        while len(case_ids):  # sorting all of them would cost more than the rest of a search
            keys, rank = sort_keys[case_ids], max(len(case_ids) - page_size, 0)
            is_later = keys < np.partition(keys, rank)[rank]
            page = case_ids[~is_later]
            yield from page[np.argsort(-sort_keys[page], kind="stable")].tolist()
            case_ids, page_size = case_ids[is_later], 8 * page_size


def is_lesion_indexed(txn: Txn, lesion: IndexedLesion) -> bool:
    """Return whether the bitmap of each of its words has `lesion`."""
    segment, position = divmod(lesion.case_id, SEGMENT_SIZE)
    bitmaps = (WORD_BITMAPS.get_bitmap(txn, segment, h) for h in array("I", lesion.hashes))
    return all(bitmap >> position & 1 for bitmap in bitmaps)


def _hash_words(words: Iterable[str]) -> set[int]:
    return {crc32(word.encode(errors="replace")) for word in words}


def _compute_sort_key(study_uid: str, words: LesionWords) -> int:
    study_date, identity = words.study_date, f"{study_uid} {words.content_digest}"
    date = int(study_date) if study_date.isdecimal() and len(study_date) == 8 else 0
    return date * _TIE_BREAK_RANGE + crc32(identity.encode()) % _TIE_BREAK_RANGE


class _IndexUpdate:
    """Collects changes, so that each row is written once, and only if a lesion's words differ."""

    def __init__(self, txn: Txn) -> None:
        self._txn = txn
        self._toggled: defaultdict[int, defaultdict[int, int]] = defaultdict(
            lambda: defaultdict(int)
        )  # by segment and hash
        self._sort_keys: defaultdict[int, dict[int, int | None]] = defaultdict(dict)  # by block

    def set_sort_key(self, case_id: int, sort_key: int | None) -> None:
        self._sort_keys[case_id // BLOCK_SIZE][case_id % BLOCK_SIZE] = sort_key

    def replace_lesions(
        self, study_uid: str, before: Collection[IndexedLesion], after: Collection[IndexedLesion]
    ) -> None:
        if not (changed := {*before} ^ {*after}):
            return
        for lesion in changed:
            segment, position = divmod(lesion.case_id, SEGMENT_SIZE)
            toggled, bit = self._toggled[segment], 1 << position
            for word_hash in array("I", lesion.hashes):
                toggled[word_hash] ^= bit
        for case_id in {lesion.case_id for lesion in before} - {x.case_id for x in after}:
            self.set_sort_key(case_id, None)
        old_ids, new_ids = ({i for x in row for i in x.report_ids} for row in (before, after))
        for report_id in old_ids - new_ids:
            WORD_STUDIES_BY_REPORT.remove(self._txn, str(report_id), study_uid)
        for report_id in new_ids - old_ids:
            WORD_STUDIES_BY_REPORT.add(self._txn, str(report_id), study_uid)
        WORD_LESIONS.put_or_delete(self._txn, study_uid, tuple(after))

    def write(self) -> None:
        for segment, bits_by_hash in self._toggled.items():
            for word_hash, bits in sorted(bits_by_hash.items()):
                if bits:
                    WORD_BITMAPS.toggle_bits(self._txn, segment, word_hash, bits)
        for block_number, sort_keys in self._sort_keys.items():
            WORD_SORT_KEYS.update_block(self._txn, block_number, sort_keys)
