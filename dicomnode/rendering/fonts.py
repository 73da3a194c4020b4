"""Measures, wraps and draws text in any script that an installed font covers."""

import unicodedata
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from PIL import ImageDraw, ImageFont

type Colour = tuple[int, int, int]

# DejaVu Sans comes with Matplotlib and has Latin, Greek, Cyrillic, Hebrew and Arabic. These have
# Chinese, Japanese and Korean, and are used where the system has them.
_SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf", "Arial Unicode.ttf")
_UNASSIGNED_CHARACTER = "\U0010ffff"
_MAX_TEXT_LENGTH = 400  # more than fit anywhere, so a longer text need not be measured


@dataclass(frozen=True)
class TextStyle:
    size_px: int
    colour: Colour
    bold: bool = False

    def measure_width(self, text: str) -> float:
        return sum(font.getlength(run) for font, run in self._split_by_font(text))

    def draw_text(
        self, canvas: ImageDraw.ImageDraw, x: float, baseline: float, text: str, align: float = 0
    ) -> None:
        """Draw one line with its start (`align` 0), centre (0.5) or end (1) at `x`."""
        x -= align * self.measure_width(text)
        for font, run in self._split_by_font(text):
            canvas.text((round(x), round(baseline)), run, self.colour, font, "ls")
            x += font.getlength(run)

    def draw_fitted(
        self, canvas: ImageDraw.ImageDraw, x: float, baseline: float, text: str, width_px: float
    ) -> None:
        """Draw one line from `x`, shrunk and then truncated to `width_px`."""
        style = self.shrink_to_fit(text, width_px - 2)  # hinting may widen a smaller size
        style.draw_text(canvas, x, baseline, style.wrap_text(text, width_px)[0])

    def shrink_to_fit(self, text: str, width_px: float) -> TextStyle:
        """Return this style reduced until `text` fits `width_px`, but to no less than 15 px."""
        fitting_size_px = int(self.size_px * width_px / max(self.measure_width(text), 1))
        return replace(self, size_px=min(self.size_px, max(fitting_size_px, 15)))

    def wrap_text(self, text: str, width_px: float, max_lines: int = 1) -> list[str]:
        """Break `text` at spaces where possible. Text beyond `max_lines` becomes an ellipsis."""
        remainder = " ".join(unicodedata.normalize("NFC", text[:_MAX_TEXT_LENGTH]).split())
        lines: list[str] = []
        while self.measure_width(remainder) > width_px:
            if len(lines) + 1 == max_lines:
                count = self._count_fitting(remainder, width_px - self.measure_width("…"))
                return [*lines, remainder[:count].rstrip() + "…"]
            count = self._count_fitting(remainder, width_px)
            space_index = remainder.rfind(" ", count // 2, count + 1)
            count = space_index if space_index > 0 else count
            lines.append(remainder[:count])
            remainder = remainder[count:].lstrip()
        return [*lines, remainder]

    def _count_fitting(self, text: str, width_px: float) -> int:
        """Return how many characters fit; at least one."""
        counts = range(1, len(text))
        return max(bisect_right(counts, width_px, key=lambda n: self.measure_width(text[:n])), 1)

    def _split_by_font(self, text: str) -> list[tuple[ImageFont.FreeTypeFont, str]]:
        default = _find_dejavu_font(self.bold)
        runs = groupby(text, partial(_find_font_for, preferred_path=default))
        return [(_load_font(path or default, self.size_px), "".join(run)) for path, run in runs]


def has_glyphs(text: str) -> bool:
    """Return whether the installed fonts cover every letter of `text`."""
    letters = filter(str.isalpha, text[:_MAX_TEXT_LENGTH])
    return all(_find_font_for(letter, _find_dejavu_font(True)) for letter in letters)


@cache
def _find_dejavu_font(bold: bool) -> str:
    matplotlib = find_spec("matplotlib")  # located only, since importing it is slow
    assert matplotlib and matplotlib.origin
    directory = Path(matplotlib.origin).parent / "mpl-data" / "fonts" / "ttf"
    return str(directory / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"))


@cache
def _find_system_fonts() -> list[str]:
    font_paths = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            font_paths.append(str(ImageFont.truetype(name).path))
    return font_paths


@lru_cache(maxsize=128)
def _load_font(font_path: str, size_px: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_path, size_px)


@lru_cache(maxsize=8192)
def _find_font_for(character: str, preferred_path: str) -> str | None:
    """Return the path of a font that has `character`, trying `preferred_path` first."""
    if character.isascii() or _has_glyph(preferred_path, character):
        return preferred_path
    return next((path for path in _find_system_fonts() if _has_glyph(path, character)), None)


def _has_glyph(font_path: str, character: str) -> bool:
    font = _load_font(font_path, 16)
    return bytes(font.getmask(character)) != bytes(font.getmask(_UNASSIGNED_CHARACTER))
