"""Finds the sizes and the image citations in a radiology report, in any language."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dicomnode.reports.model import CitedImage
from dicomnode.reports.tokens import TokenizedText
from dicomnode.reports.vocabulary import Vocabulary

MAX_SIZE_MM = 500

_LETTER = r"[a-zα-ωа-я]"
_GAP = r"\s{0,3}"
_DECIMAL = r"(?:\d{1,3}(?:[.,]\d{1,2})?|\.\d{1,2})"
_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_TIMES = "[x×*х]"  # noqa: RUF001
_NOT_CITATION = re.compile(r"img\d{4}|series (?:19|20)\d\d: ?\d+")  # a procedure code; a journal
_COUNT_PREFIX = re.compile(r"(?:number of|total(?: of)?|no\. of) $")
_LIST_GAP = re.compile(r"\W{0,3}(?:and|&)?\W{0,3}")


class Size(NamedTuple):
    """A measurement between two offsets. `link` joins `other_mm` to it: "6 to 8 mm"."""

    start: int
    end: int
    largest_mm: float
    link: str = ""  # "range" or "list"
    other_mm: tuple[float, ...] = ()


class Citation(NamedTuple):
    start: int
    end: int
    images: tuple[CitedImage, ...]


class _Patterns(NamedTuple):
    size: re.Pattern[str]
    dimension: re.Pattern[str]
    citation: re.Pattern[str]
    number_pairs: re.Pattern[str]
    image_list_item: re.Pattern[str]


def find_sizes(folded_text: str, vocabulary: Vocabulary) -> Iterator[Size]:
    patterns, centimetres = _compile_patterns(vocabulary), vocabulary.words["centimetres"]
    for match in patterns.size.finditer(folded_text):
        factor, values = 1, []
        for number, unit in reversed(patterns.dimension.findall(match["dimensions"])):
            factor = (10 if unit in centimetres else 1) if unit else factor
            values.append(_parse_number(number) * factor)
        numbers = re.findall(_DECIMAL, match["range"] or match["list"] or "")
        others = tuple(round(_parse_number(number) * factor, 2) for number in numbers)
        link = "range" if match["range"] else "list" if others else ""
        if 0 < max(values) <= MAX_SIZE_MM:
            yield Size(match.start(), match.end(), round(max(values), 2), link, others)


def find_citations(text: TokenizedText, vocabulary: Vocabulary) -> list[Citation]:
    """Return every citation of an image, whichever study it is of, in the text's order."""
    patterns, folded = _compile_patterns(vocabulary), text.folded
    citations, masked_parts, position = list[Citation](), list[str](), 0
    for match in patterns.citation.finditer(folded):
        parts = {name.rstrip("_"): value for name, value in match.groupdict().items() if value}
        series = int(parts["series"]) if "series" in parts else None
        before = folded[max(match.start() - 14, position) : match.start()]
        if _NOT_CITATION.fullmatch(match[0]) or (series is None and _COUNT_PREFIX.search(before)):
            continue
        is_adjacent = match.start() - position < 10 and _LIST_GAP.fullmatch(before)
        if series is None and citations and is_adjacent:  # "series 5, image 18 and image 20"
            series = citations[-1].images[0].series
        images = _parse_images(series, parts["images"], patterns)
        citations.append(Citation(match.start(), match.end(), images))
        masked_parts += [folded[position : match.start()], "_" * len(match[0])]
        position = match.end()
    for match in patterns.number_pairs.finditer("".join([*masked_parts, folded[position:]])):
        if _is_image_pair(text, match, vocabulary):
            images = _parse_images(int(match["series"]), match["images"], patterns)
            citations.append(Citation(match.start(), match.end(), images))
    return sorted(citations)


def _parse_number(text: str) -> float:
    return _NUMBER_WORDS.index(text) + 1 if text.isalpha() else float(text.replace(",", "."))


def _parse_images(series: int | None, text: str, patterns: _Patterns) -> tuple[CitedImage, ...]:
    images = []
    for first, last in patterns.image_list_item.findall(text):
        is_range = last and int(last) > int(first)
        images.append(CitedImage(series, int(first), int(last) if is_range else None))
    return tuple(dict.fromkeys(images))


def _is_image_pair(text: TokenizedText, match: re.Match[str], vocabulary: Vocabulary) -> bool:
    """Tell series:image and series/image from a time, a date and a ratio."""
    index, digits = text.find_token(match.start()), re.split(r"\D", match["images"])[0]
    series, image = int(match["series"]), int(digits)
    before, after = text.get_word(index - 1), text.get_word(text.find_token(match.end()))
    if "0" in (digits[0], match["series"][0]) or after in vocabulary.words["time_units"]:
        return False
    context = [word for word in text.words[max(index - 12, 0) : index] if word.isalpha()]
    is_listed = before in (",", ";", "and") and after in (")", "]", ",", ";")
    is_enclosed = before in ("(", "[") or is_listed
    is_other_number = not vocabulary.words["number_contexts"].isdisjoint(context[-1:])
    if match["mark"] == "/":
        is_month = series <= 12 and 1900 <= image <= 2100
        is_blood_pressure = image < series < 200 and series > 20
        is_grade = image <= 5
        return is_enclosed and not (is_month or is_blood_pressure or is_grade or is_other_number)
    could_be_time = series <= 24 and image <= 59 and len(digits) == 2
    if not could_be_time:
        is_ratio = (series == 1 and (image == 1 or image % 100 == 0)) or "ratio" in context[-3:]
        return not is_ratio and (is_enclosed or image > 9)
    is_call = not vocabulary.words["calls"].isdisjoint(context)
    has_date = before != "(" and "/" in text.words[max(index - 5, 0) : index]
    return (is_enclosed or before == "on") and not (is_other_number or is_call or has_date)


@lru_cache(maxsize=4)
def _compile_patterns(vocabulary: Vocabulary) -> _Patterns:
    """Every quantifier is bounded, so that matching takes linear time."""

    def join_words(*names: str) -> str:
        words = sorted(
            {w for name in names for w in vocabulary.words[name]}, key=lambda w: (-len(w), w)
        )
        return f"(?:{'|'.join(map(re.escape, words))})(?!{_LETTER})"

    units = sorted(vocabulary.words["millimetres"] | vocabulary.words["centimetres"], key=len)[::-1]
    unit = f"(?:{'|'.join(map(re.escape, units))})"
    number = rf"(?:{_DECIMAL}|(?:{'|'.join(_NUMBER_WORDS)})(?=[ -]{unit}))"
    axis = rf"(?:{_GAP}\([a-z .-]{{1,16}}\)|\s(?:ap|tr|cc|tv|ml|si)\b)?"
    factor = rf"{_DECIMAL}(?:{_GAP}{unit})?{axis}{_GAP}(?:{_TIMES}|by){_GAP}"
    size = (
        rf"(?=[\d.otfsen])(?<![\d.a-z/:])(?<!\d,)"
        rf"(?:(?P<range>{_DECIMAL}{_GAP}(?:-|~|{join_words('range_links')}){_GAP})"
        rf"|(?P<list>(?:{_DECIMAL},\s){{0,5}}{_DECIMAL},?\sand\s))?"
        rf"(?P<dimensions>(?:{factor}){{0,2}}{number}{axis}{_GAP}-?{unit})"
        rf"(?!{_LETTER}|[23²³^]|/[a-z]|\s?hg\b)"
    )
    prefix = rf"\.?{_GAP}(?:(?:number|numbers|no|nr|n[o°]?)\b\.?)?{_GAP}[#:=]?{_GAP}#?"
    series_word, image_word = join_words("series") + prefix, join_words("image") + prefix
    not_measured = (
        rf"(?!\d|[.,]\d{{1,2}}{_GAP}(?:{unit}|{_TIMES})|\.\d"
        rf"|{_GAP}-?(?:{unit}\b|{_TIMES}{_GAP}\d|%|d\b|kv|day|week|month|year|min))"
    )
    item = rf"\d{{1,4}}(?:{_GAP}(?:-|{join_words('range_links')}){_GAP}\d{{1,4}})?{not_measured}"
    link = join_words("citation_links")
    item_end = (
        rf"(?!{_GAP}[:/]{_GAP}\d)(?={_GAP}(?:[^\w\s]|$|\n|{join_words('list_links')}|{link}))"
    )
    images = (
        rf"{item}(?:{_GAP}(?:,|,?{_GAP}{join_words('list_links')}){_GAP}#?{item}{item_end}){{0,20}}"
    )
    total = rf"(?:{_GAP}(?:/|of){_GAP}\d{{1,4}}(?![\d/]))?"
    filler = rf"[\s,;:/(.-]{{0,4}}(?:(?:{link}|{join_words('planes')})[\s,)]{{1,3}}){{0,3}}"
    series = r"\d{1,5}"
    forms = (
        rf"{join_words('series')}{_GAP}/{_GAP}{image_word}(?P<series>{series})[/:](?P<images>{images})",
        rf"{series_word}(?P<series_>{series})(?:{filler}{image_word}|{_GAP}[/:#]{_GAP}|(?:-|,\s?)(?=\d{{2,4}}\)))(?P<images_>{images}){total}",
        rf"s[:# ]?(?P<series__>{series})[\s,/:]{{0,2}}i(?:m|ma|mg)?:?\s?(?P<images__>{images})",
        rf"{image_word}(?P<series___>{series}):{_GAP}(?P<images___>{images})",
        rf"{image_word}(?P<images____>{images}){total}(?!/\d)"
        rf"(?:{filler}{series_word}(?P<series____>{series})(?!\d|{filler}{image_word}\d{{1,4}}+(?!{filler}{series_word})))?",
        r"第(?P<images_____>\d{1,4}(?:-\d{1,4})?)[层幅帧]",
    )
    pairs = (
        rf"(?=\d)(?<![\w.:/-])(?P<series>\d{{1,4}})(?: (?=: ))?(?P<mark>[:/])"
        rf"(?:(?:(?<=\(\d:)|(?<= :)|(?<=\(\d\d:)|(?<=\(\d{{3}}:)) )?"
        rf"(?P<images>{images})(?![:/]\d|[a-z])"
    )
    return _Patterns(
        re.compile(size, re.ASCII),
        re.compile(rf"({number}){axis}{_GAP}-?({unit})?", re.ASCII),
        re.compile(rf"(?<!{_LETTER})(?:{'|'.join(forms)})", re.ASCII),
        re.compile(pairs, re.ASCII),
        re.compile(rf"(\d+)(?:{_GAP}(?:-|{join_words('range_links')}){_GAP}(\d+))?", re.ASCII),
    )
