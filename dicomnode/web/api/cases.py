"""The route that finds lesions by the words of their reports."""

from typing import Annotated

from fastapi import APIRouter, Query

from dicomnode.search import words as word_search
from dicomnode.web.api.schemas import TextParameter
from dicomnode.web.context import ReaderContext

router = APIRouter(tags=["search"])


@router.get("/cases", name="cases")
def find_cases(
    words: TextParameter,
    context: ReaderContext,
    count: Annotated[int, Query(ge=1, le=word_search.MAX_COUNT)] = word_search.DEFAULT_COUNT,
) -> word_search.FoundCases:
    """List the lesions whose reports have all the words, without identifying their patients."""
    return word_search.find_cases(context.store, words, count, context.actor)
