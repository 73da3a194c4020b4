"""The exclusion list: listing, adding, lifting, and following an uploaded opt-out file."""

from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from dicomnode.maintenance import exclusions
from dicomnode.maintenance.exclusions import ExclusionRow, sync_opt_outs
from dicomnode.storage.exclusion_list import ExclusionLevel
from dicomnode.web.api.schemas import RequestModel, TextParameter
from dicomnode.web.context import AdminContext, RequestContext
from retrieval.errors import InputError

_LiftCount = Annotated[int, Query(ge=0, description="Confirms an earlier `absent_count`")]

router = APIRouter(prefix="/admin/exclusions", tags=["administration"])


class ExclusionPage(BaseModel):
    exclusions: list[ExclusionRow] = Field(description="Newest first")
    total: int


class ExclusionSubjects(RequestModel):
    patient_ids: list[TextParameter] = Field([])
    issuer: TextParameter = Field("", description="Of `patient_ids`, where patients share an ID")
    studies: list[TextParameter] = Field([], description="UIDs, accession numbers or case codes")


class ExclusionAddition(ExclusionSubjects):
    level: ExclusionLevel = "never-hit"


class ExclusionRemoval(ExclusionSubjects):
    entries: list[TextParameter] = Field([], description="IDs of entries")


class OptOutSyncResponse(BaseModel):
    patient_count: int = Field(description="In the file")
    added_count: int
    absent_count: int = Field(description="Earlier opt-outs that the file lacks, and that remain")
    lifted_count: int
    warnings: list[str]
    unread_sheets: list[str] = Field(description="If any, nothing is lifted")


@router.get("")
def list_exclusions(
    context: AdminContext, limit: Annotated[int, Query(ge=1, le=10**6)] = 100
) -> ExclusionPage:
    """List the newest entries, each with the stored studies that it covers."""
    store = context.store
    entries = [entry for entry in store.exclusions.load().entries.values() if not entry.parent_id]
    rows = exclusions.list_exclusion_rows(store, entries[::-1][:limit])
    return ExclusionPage(exclusions=rows, total=len(entries))


@router.post("")
def add_exclusions(body: ExclusionAddition, context: AdminContext) -> list[ExclusionRow]:
    """Exclude patients or studies, stored or not."""
    if not (body.patient_ids or body.studies):
        raise InputError("patient_ids and studies are both empty")
    store = context.store
    entries = exclusions.add_exclusions(
        store, body.patient_ids, body.studies, body.issuer, body.level, context.actor
    )
    return exclusions.list_exclusion_rows(store, entries)


@router.post("/remove")
def remove_exclusions(body: ExclusionRemoval, context: AdminContext) -> list[ExclusionRow]:
    """Lift entries, and list those that were lifted."""
    if not (body.patient_ids or body.studies or body.entries):
        raise InputError("patient_ids, studies and entries are all empty")
    return exclusions.remove_exclusions(
        context.store, body.patient_ids, body.studies, body.issuer, body.entries, context.actor
    )


@router.post("/sync")
async def sync_exclusions(context: AdminContext, lift_count: _LiftCount = 0) -> OptOutSyncResponse:
    """Exclude everyone in the body, a CSV or Excel file. Nothing is lifted without `lift_count`."""
    return await run_in_threadpool(_sync_file, context, await context.request.body(), lift_count)


def _sync_file(context: RequestContext, content: bytes, confirmed_count: int) -> OptOutSyncResponse:
    store = context.store
    with NamedTemporaryFile(dir=store.files.incoming_directory) as file:
        path = Path(file.name)
        path.write_bytes(content)
        try:
            result = sync_opt_outs(store, path, context.actor)
        except InputError as error:
            raise InputError(str(error).replace(path.name, "the file")) from error
    is_lifting = 0 < confirmed_count == len(result.absent) and not result.unread_sheets
    lifted = result.absent if is_lifting else []
    if lifted:
        exclusions.delete_exclusion_entries(store, lifted, context.actor)
    return OptOutSyncResponse(
        patient_count=result.patient_count,
        added_count=result.added_count,
        absent_count=len(result.absent) - len(lifted),
        lifted_count=len(lifted),
        warnings=result.warnings,
        unread_sheets=[text.replace(path.name, "the file") for text in result.unread_sheets],
    )
