"""Converts the documents that reports embed (PDF, HTML, CDA and plain text) to plain text."""

import base64
import io
import logging
import re
from email.message import Message
from html.parser import HTMLParser
from itertools import count

from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

MAX_TEXT_LENGTH = 200_000
MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_MARKUP_LENGTH = 2 * 2**20
MAX_PDF_PAGES = 100
MAX_PDF_CONTENT_BYTES = 4 * 2**20  # of all pages' drawing instructions, decompressed
MAX_PDF_OPERATORS = 200_000

_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0e-\x1f\x7f\u00ad\u200b\ufeff\ud800-\udfff]")
_PARAGRAPH_TAGS = frozenset({"p", "paragraph", "section", "table", "ul", "ol", "list", "pre"})
_LINE_TAGS = frozenset(
    {"br", "div", "tr", "li", "item", "title", "caption", "dt", "h1", "h2", "h3", "h4", "h5", "h6"}
)
_HIDDEN_TAGS = frozenset({"script", "style", "head", "entry", "del", "s", "strike"})

logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings quote the document


def clean_text(text: str) -> str:
    """Normalise line ends and drop control characters. InputError beyond `MAX_TEXT_LENGTH`."""
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"the report's text is over {MAX_TEXT_LENGTH:,} characters long")
    lines = (line.rstrip() for line in _CONTROL_CHARACTERS.sub("", text).splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def decode_base64(encoded: str) -> bytes:
    with wrap_input_errors("the embedded document is not valid Base64"):
        return base64.b64decode("".join(encoded.split()), validate=True)


def extract_document_text(content: bytes, media_type: str, default_charset: str = "utf-8") -> str:
    """Return the text of a document; "" if it has none, as a scan or a picture has."""
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(f"the embedded document is over {MAX_DOCUMENT_BYTES // 2**20} MB")
    if b"%PDF-" in content[:1024] or "pdf" in media_type.lower():
        return _extract_pdf_text(content)
    if content.startswith(b"{\\rtf") or not re.search("(?i)text|xml|html|cda|^$", media_type):
        return ""
    header = Message()
    with wrap_input_errors("the embedded document is not text in its character set"):
        header["Content-Type"] = media_type
        declaration = re.match(rb"<\?xml[^>]{0,40}encoding=[\"']([\w-]+)", content)
        charset = declaration[1].decode() if declaration else header.get_content_charset()
        text = content.decode(charset or default_charset)
    return extract_markup_text(text) if text.lstrip("\ufeff \r\n").startswith("<") else text


def extract_markup_text(markup: str) -> str:
    """Return the text of HTML, or of a CDA document's sections. No entity is ever resolved."""
    if len(markup) > MAX_MARKUP_LENGTH:
        raise InputError(f"the HTML or XML is over {MAX_MARKUP_LENGTH:,} characters long")
    if "ClinicalDocument" in markup[:2000]:
        markup = "".join(markup.partition("<structuredBody")[1:])
    parser = _TextCollector()
    with wrap_input_errors("the HTML or XML is malformed"):
        parser.feed(markup)
        parser.close()
    return "\n".join(" ".join(line.split()) for line in "".join(parser.parts).split("\n"))


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._hidden_depth = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._hidden_depth += tag in _HIDDEN_TAGS
        self._add_break(tag)

    def handle_endtag(self, tag: str) -> None:
        self._hidden_depth = max(self._hidden_depth - (tag in _HIDDEN_TAGS), 0)
        if tag != "br":
            self._add_break(tag)

    def handle_data(self, data: str) -> None:
        if not self._hidden_depth:
            self.parts.append(" " if data.isspace() else data)

    def _add_break(self, tag: str) -> None:
        if tag in _PARAGRAPH_TAGS or tag in _LINE_TAGS:
            self.parts.append("\n\n" if tag in _PARAGRAPH_TAGS else "\n")
        elif tag in ("td", "th"):
            self.parts.append(" ")


def _extract_pdf_text(content: bytes) -> str:
    from pypdf import PdfReader

    operator_counter = count()

    def count_operator(*_: object) -> None:
        if next(operator_counter) > MAX_PDF_OPERATORS:
            raise InputError(f"the PDF has over {MAX_PDF_OPERATORS:,} drawing operators")

    with wrap_input_errors("the PDF is corrupt or needs a password"):
        pages = PdfReader(io.BytesIO(content)).pages
        if len(pages) > MAX_PDF_PAGES:
            raise InputError(f"the PDF has over {MAX_PDF_PAGES} pages")
        texts, content_bytes = [], 0
        for page in pages:
            stream = page.get_contents()
            content_bytes += 0 if stream is None else len(stream.get_data())
            if content_bytes > MAX_PDF_CONTENT_BYTES:
                raise InputError(f"the PDF's pages hold over {MAX_PDF_CONTENT_BYTES // 2**20} MB")
            texts.append(page.extract_text(visitor_operand_before=count_operator))
    return "\n".join(texts)
