"""Request types that several routes share. Coordinates are patient mm (LPS)."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from retrieval.errors import InputError
from retrieval.geometry import Box

MAX_COORDINATE_MM = 1e6  # far beyond any scanner's range

CoordinateMm = Annotated[float, Field(ge=-MAX_COORDINATE_MM, le=MAX_COORDINATE_MM)]
BoxCorners = Annotated[
    list[CoordinateMm], Field(min_length=6, max_length=6, description="x, y, z low, then high")
]
DateParameter = Annotated[
    str,
    BeforeValidator(str.strip),
    Field(pattern=r"^(\d{4}-?\d\d-?\d\d)?$", description="2024-01-31 or 20240131"),
    AfterValidator(lambda date: date.replace("-", "")),
]
TextParameter = Annotated[str, Field(max_length=500)]


class RequestModel(BaseModel):
    """An unknown field is refused, since ignoring a misspelt one would change the result."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def split_numbers(values: list[str]) -> list[str]:
    """Accept several numbers in one parameter, separated by commas or, as in DICOM, backslashes."""
    return [number for value in values for number in re.split(r"[,\\]", value)]


def create_box(corners: list[float]) -> Box:
    return Box(corners[:3], corners[3:])


def describe_binary_response(media_type: str) -> dict[int | str, dict[str, object]]:
    """Return the OpenAPI `responses` of a route whose body is of `media_type`."""
    return {200: {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}}


class DateRangeQuery(RequestModel):
    date_from: DateParameter = ""
    date_to: DateParameter = ""

    def build_date_keys(self) -> dict[str, str]:
        """Return the range as a C-FIND key. Raises InputError if it is reversed."""
        if self.date_to and self.date_from > self.date_to:
            raise InputError("the date range ends before it starts")
        has_bound = self.date_from or self.date_to
        return {"StudyDate": f"{self.date_from}-{self.date_to}"} if has_bound else {}
