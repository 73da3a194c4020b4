"""C-FIND matching (PS3.4 C.2.2.2) on plain attributes, for queries, filters and rules alike.

Keys and attributes both map DICOM keywords to text, with multiple values joined by a backslash.
A multi-valued key matches any of its values, and a multi-valued attribute matches if any value
does. An empty attribute matches only a universal key.
"""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import cache
from math import inf
from operator import call

from pydicom.datadict import dictionary_VR, tag_for_keyword

from retrieval.errors import InputError

type QueryKeys = Mapping[str, str]
type TextPredicate = Callable[[str], bool]
type Matcher = Callable[[Mapping[str, str]], bool]

MAX_FUZZY_NAME_LENGTH = 1024

_MAX_PADDING_LENGTH = 8  # of "^*^*^*^*"; listing each prefix of a longer one takes quadratic memory
_FREE_TEXT_VRS = frozenset({"LT", "ST", "UR", "UT"})  # where a backslash is just a character
_NUMERIC_VRS = frozenset({"DS", "FD", "FL", "IS", "SL", "SS", "SV", "UL", "US", "UV", "US or SS"})

_MONTH_DAY = r"(?:0[1-9]|1[0-2])\.?(?:0[1-9]|[12]\d|3[01])"
_TIME = r"(?:[01]\d|2[0-4])(?::?[0-5]\d(?::?[0-6]\d(?:\.\d{1,6})?)?)?"
# The pattern of each date or time VR, with ACR-NEMA separators allowed, and an example range.
_DATE_TIME_FORMATS = {
    "DA": (rf"(\d{{4}}\.?{_MONTH_DAY})", "20240101-20241231"),
    "TM": (rf"({_TIME})", "0800-1730"),
    "DT": (rf"(\d{{4}}(?:{_MONTH_DAY}(?:{_TIME})?|\d\d)?)(?:[+-][01]\d[0-5]\d)?", "2024-202406"),
}
_DATE_TIME_DIGITS = len("YYYYMMDDHHMMSSFFFFFF")
_DATE_TIME_PAIRS = (("StudyDate", "StudyTime"), ("SeriesDate", "SeriesTime"))
_FUZZY_IDENTIFIERS = ("PatientID", "AccessionNumber")

# Letters that Unicode does not decompose.
_TO_BASE_LETTERS = str.maketrans(
    {"æ": "ae", "ð": "d", "đ": "d", "ħ": "h", "ł": "l", "ø": "o", "œ": "oe", "þ": "th"}
    | {"\N{LATIN SMALL LETTER DOTLESS I}": "i", "\N{MODIFIER LETTER APOSTROPHE}": "'"}
)
_TO_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
_KEY_SEPARATORS = re.compile(r"[\s,^=*]+")
_KEY_WORD = re.compile(r"(?:[^\W_]|\?)+")
_PUNCTUATION = r"(?:[^\w^=]|_)*+"  # within one name component


def build_matcher(
    keys: QueryKeys, *, fuzzy: bool = False, combine_date_time: bool = False
) -> Matcher:
    """Return a predicate on attributes that match all `keys`. A malformed key raises InputError.

    `fuzzy` matches names by `build_name_matcher`, and PatientID and AccessionNumber in any case.
    `combine_date_time` matches a date range and its time range as one period.
    """
    remaining, periods = dict(keys), []
    for date_keyword, time_keyword in _DATE_TIME_PAIRS if combine_date_time else ():
        if period := _build_period_matcher(date_keyword, time_keyword, keys):
            periods.append(period)
            del remaining[date_keyword], remaining[time_keyword]
    predicates = [
        (keyword, _build_attribute_predicate(keyword, key, fuzzy))
        for keyword, key in remaining.items()
        if not is_universal(key)
    ]

    def matches(attributes: Mapping[str, str]) -> bool:
        for keyword, predicate in predicates:
            if not predicate(attributes.get(keyword, "")):
                return False
        return not periods or all(period(attributes) for period in periods)

    return matches


def compile_wildcard(pattern: str, ignore_case: bool = False) -> TextPredicate:
    """Return a whole-text predicate. In `pattern`, `*` is any run of characters and `?` is one."""
    # fnmatch writes atomic groups, so no pattern takes exponential time.
    literal_brackets = pattern.replace("[", "[[]")
    expression = re.compile(fnmatch.translate(literal_brackets), re.I if ignore_case else 0)
    return lambda text: expression.match(text) is not None


def is_universal(key: str) -> bool:
    """Return whether a key matches everything. Callers send `*` for dates and UIDs too."""
    return not key.strip("* \0")


def get_exact_values(key: str) -> list[str]:
    """Return the values of `key`, for an index lookup; none if it contains a wildcard."""
    return [] if "*" in key or "?" in key else split_values(key)


def split_values(text: str) -> list[str]:
    return [value for part in text.split("\\") if (value := part.strip(" \0"))]


def list_comparable_texts(keyword: str, attribute: str) -> list[str]:
    """Return the texts of a string or name attribute that `list_required_patterns` applies to."""
    values = split_values(attribute) if attribute else []
    if _get_vr(keyword) != "PN":
        return values
    return sorted({group for name in values for group in _list_name_groups(name)})


def list_required_patterns(keyword: str, key: str) -> list[list[str]]:
    """Return lists of wildcards. If an attribute matches `key`, each list matches one of its texts.

    That holds for a string or name attribute, without `fuzzy`.
    """
    values = split_values(key)
    if _get_vr(keyword) != "PN":
        return [values]
    lists_by_value = []
    for value in values:
        groups = [group.rstrip("^") for group in value.casefold().rstrip("^=").split("=")[:3]]
        if len(groups) > 1:  # a name may lack a group, which then has no text
            groups = [group for group in groups if group.strip("^*?")]
        lists_by_value.append([_list_unpadded_patterns(group) for group in groups] or [["*"]])
    if len(lists_by_value) == 1:
        return lists_by_value[0]
    return [[pattern for lists in lists_by_value for pattern in lists[0]]]


def _list_unpadded_patterns(pattern: str) -> list[str]:
    """A name is matched with carets appended, which the end of `pattern` may consume."""
    min_length = len(pattern.rstrip("^*?")) if "^" in pattern else len(pattern)
    if len(pattern) - min_length > _MAX_PADDING_LENGTH:
        return [f"{pattern[:min_length]}*"]
    return [pattern[:length] for length in range(min_length, len(pattern) + 1)]


def parse_date_time_number(keyword: str, attribute: str) -> float | None:
    """Return a date or time on the scale of `list_date_time_limits`; None if it matches no key.

    An attribute that one number cannot represent gives infinity.
    """
    values = split_values(attribute)
    if len(values) > 1 or not attribute.isascii():
        return inf
    match = re.fullmatch(_DATE_TIME_FORMATS[_get_vr(keyword)][0], "".join(values))
    return _to_number(_pad_digits(match[1], "0")) if match else None


def list_date_time_limits(keyword: str, key: str) -> list[tuple[float, float]]:
    """Return inclusive ranges of numbers that include every date or time that matches `key`."""
    limits = (_parse_limits(keyword, _get_vr(keyword), value) for value in split_values(key))
    return [(_to_number(a), _to_number(b)) for a, b in limits] if key.isascii() else [(0, inf)]


def _to_number(digits: str) -> float:
    return float(digits[:15])  # which a float64 holds exactly


@cache
def _get_vr(keyword: str) -> str:
    return dictionary_VR(keyword)


def _build_attribute_predicate(keyword: str, key: str, fuzzy: bool) -> TextPredicate:
    tag = tag_for_keyword(keyword)
    if tag is None:
        raise InputError(f"{keyword} is not a DICOM keyword")
    vr = dictionary_VR(tag)
    if vr in _FREE_TEXT_VRS:
        return compile_wildcard(key.strip())
    if fuzzy and vr == "PN" and len(key) > MAX_FUZZY_NAME_LENGTH:
        raise InputError(f"{keyword} is over {MAX_FUZZY_NAME_LENGTH} characters long")
    if vr == "UI":
        uids = frozenset(split_values(key))
        return lambda attribute: not uids.isdisjoint(split_values(attribute))
    predicates = [_build_value_predicate(keyword, vr, value, fuzzy) for value in split_values(key)]
    return lambda text: any(matches(v) for v in split_values(text) for matches in predicates)


def _build_value_predicate(keyword: str, vr: str, key: str, fuzzy: bool) -> TextPredicate:
    if vr in _DATE_TIME_FORMATS:
        return _build_range_predicate(keyword, vr, key)
    if vr in _NUMERIC_VRS:
        expected = _parse_number(key)
        if expected is None:
            raise InputError(f"{keyword} is not a number")
        return lambda value: _parse_number(value) == expected
    if vr == "PN":
        return build_name_matcher(key) if fuzzy else _build_name_predicate(key)
    return compile_wildcard(key, ignore_case=fuzzy and keyword in _FUZZY_IDENTIFIERS)


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _build_name_predicate(key: str) -> TextPredicate:
    """Match a whole name or any one component group, ignoring case and trailing carets."""
    pattern = key.rstrip("^=").casefold()
    if "=" in pattern:  # each component group must match the one at the same index
        predicates = [_build_name_predicate(group or "*") for group in pattern.split("=")[:3]]
        return lambda name: all(map(call, predicates, f"{name}==".split("="), strict=False))
    predicate = compile_wildcard(pattern)

    def matches(name: str) -> bool:
        groups = _list_name_groups(name)
        return any(predicate(s + "^" * (pattern.count("^") - s.count("^"))) for s in groups)

    return matches


def _list_name_groups(name: str) -> list[str]:
    return [group.rstrip("^=").casefold() for group in {name, *name.split("=")}]


def _parse_limits(keyword: str, vr: str, key: str) -> tuple[str, str]:
    """Return the padded limits of a range; a single value is the range that it spans."""
    pattern, example = _DATE_TIME_FORMATS[vr]
    if single := re.fullmatch(pattern, key):
        first = last = single[1]
    elif limits := _parse_range(vr, key):
        first, last = limits
    else:
        raise InputError(f"{keyword} is no value or range like {example}")
    low, high = _pad_digits(first, "0"), _pad_digits(last, "9")
    if low > high:
        raise InputError(f"{keyword} range ends before it starts")
    return low, high


def _build_range_predicate(keyword: str, vr: str, key: str) -> TextPredicate:
    """Time zones are not applied."""
    low, high = _parse_limits(keyword, vr, key)
    expression = re.compile(_DATE_TIME_FORMATS[vr][0])

    def matches(value: str) -> bool:
        match = expression.fullmatch(value)
        return match is not None and low <= _pad_digits(match[1], "0") <= high

    return matches


def _build_period_matcher(date_keyword: str, time_keyword: str, keys: QueryKeys) -> Matcher | None:
    """Match two ranges as one period (PS3.4 C.2.2.2.5.4). None unless they have the same form."""
    dates = _parse_range("DA", keys.get(date_keyword, "").strip(" \0"))
    times = _parse_range("TM", keys.get(time_keyword, "").strip(" \0"))
    if not dates or not times or [*map(bool, dates)] != [*map(bool, times)]:
        return None
    low, high = _pad_digits(dates[0] + times[0], "0"), _pad_digits(dates[1] + times[1], "9")
    if low > high:
        raise InputError(f"{date_keyword} and {time_keyword} range ends before it starts")
    date_pattern, time_pattern = (re.compile(_DATE_TIME_FORMATS[vr][0]) for vr in ("DA", "TM"))

    def matches(attributes: Mapping[str, str]) -> bool:
        date = date_pattern.fullmatch(attributes.get(date_keyword, ""))
        time = time_pattern.fullmatch(attributes.get(time_keyword, ""))
        time_text = time[1] if time else ""
        return date is not None and low <= _pad_digits(date[1] + time_text, "0") <= high

    return matches


def _parse_range(vr: str, key: str) -> tuple[str, str] | None:
    pattern = _DATE_TIME_FORMATS[vr][0]
    match = re.fullmatch(rf"(?:{pattern})? *- *(?:{pattern})?", key)
    return (match[1] or "", match[2] or "") if match else None


def _pad_digits(date_time: str, fill: str) -> str:
    return date_time.replace(".", "").replace(":", "").ljust(_DATE_TIME_DIGITS, fill)


def build_name_matcher(key: str) -> TextPredicate:
    """Return a fuzzy predicate on a PN value, ignoring word order, case, accents and punctuation.

    Each word of `key` must start a word of the name or, if `key` has a `*` before its end, lie
    anywhere within one. `?` is one character. A key without letters or digits matches nothing.
    """
    patterns = _compile_words(key)

    def matches(name: str) -> bool:
        text = "=".join(_list_spellings(name))
        return bool(patterns) and all(pattern.search(text) for pattern in patterns)

    return matches


def build_name_prefilter(key: str) -> TextPredicate:
    """Return a predicate that holds for at least one component group of each matching name."""
    patterns = _compile_words(f"*{key}")
    if not patterns:
        return lambda _: False
    search = max(patterns, key=lambda pattern: len(pattern.pattern)).search
    return lambda group: bool(search("=".join(_list_spellings(group))))


def _compile_words(key: str) -> list[re.Pattern[str]]:
    """Return one pattern per word. Punctuation splits a word into parts, or is left out of it."""
    start = "" if "*" in key.rstrip("* \0") else r"(?<![^\W_])"
    patterns = []
    for word in _KEY_SEPARATORS.split(key):
        alternatives = []
        for spelling in _list_spellings(word):
            if parts := _KEY_WORD.findall(spelling):
                alternatives.append(start + _translate_letters("".join(parts)))
            if len(parts) > 1:
                lookaheads = (f"(?=.*?{start}{_translate_letters(part)})" for part in parts)
                alternatives.append("^" + "".join(lookaheads))
        if alternatives:
            patterns.append(re.compile("|".join(alternatives), re.DOTALL))
    return patterns


def _translate_letters(letters: str) -> str:
    return _PUNCTUATION.join(r"[^\W_]" if letter == "?" else letter for letter in letters)


def _list_spellings(text: str) -> list[str]:
    """Return `text` in lower case without accents: "Müller" gives "muller" and "mueller"."""
    if text.isascii():
        return [text.lower()]
    folded = unicodedata.normalize("NFKC", text).casefold()
    spellings = dict.fromkeys((folded, folded.translate(_TO_DIGRAPHS)))
    return [_remove_accents(spelling) for spelling in spellings]


def _remove_accents(text: str) -> str:
    letters = unicodedata.normalize("NFD", text).translate(_TO_BASE_LETTERS)
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
