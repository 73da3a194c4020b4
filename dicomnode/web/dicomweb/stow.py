"""STOW-RS: objects are stored one at a time, by the same code path as C-STORE."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from io import BytesIO

from fastapi import APIRouter, HTTPException, Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.concurrency import run_in_threadpool

from dicomnode.dicom.sop_classes import ANNOTATION_KIND_BY_SOP_CLASS
from dicomnode.dicom.transfer_syntaxes import UnsupportedSyntaxError
from dicomnode.network.dimse import DimseError, StatusCode, report_failure
from dicomnode.storage.catalogue import Instance
from dicomnode.storage.intake import identify_instance
from dicomnode.web.context import ReaderContext, RequestContext
from dicomnode.web.dicomweb import json_model
from dicomnode.web.dicomweb.json_model import DicomJsonResponse, JsonObject, build_json_dataset
from retrieval.errors import InputError

MAX_OBJECTS = 100_000  # in one request

# What a reader may store. A Key Object Selection could be a note that rejects images.
_MARK_SOP_CLASSES = {
    uid for uid, kind in ANNOTATION_KIND_BY_SOP_CLASS.items() if kind not in ("selection", "dose")
}
_TOO_LARGE = "the object is over dicom.max_object_mb"
_QUARANTINED = 0x0001  # a Warning Reason of the node's own
_TRANSFER_SYNTAX_NOT_SUPPORTED = 0xC122  # a Failure Reason (PS3.18 I.2.2)

router = APIRouter(tags=["DICOMweb"], default_response_class=DicomJsonResponse)


@router.post("/studies", name="store")
@router.post("/studies/{study}", name="store")
async def store_instances(context: ReaderContext) -> DicomJsonResponse:
    """Store DICOM files, each on disk before the reply. A reader may store only marks."""
    transaction = _StoreTransaction(context)
    max_bytes = context.node.settings.dicom.max_object_mb << 20
    async for content in _iterate_files(context.request, max_bytes):
        if len(transaction.stored) + len(transaction.failed) == MAX_OBJECTS:
            raise HTTPException(413, f"the upload has over {MAX_OBJECTS} objects")
        await run_in_threadpool(transaction.store_object, content)
    return transaction.build_response()


@dataclass
class _StoreTransaction:
    context: RequestContext
    stored: list[JsonObject] = field(default_factory=list)
    failed: list[JsonObject] = field(default_factory=list)
    codes: set[int] = field(default_factory=set)  # of the failures and warnings

    def store_object(self, content: bytes | None) -> None:
        node, actor = self.context.node, self.context.actor
        item: dict[str, str] = {}
        try:
            if content is None:
                raise DimseError(StatusCode.OUT_OF_RESOURCES, _TOO_LARGE)
            _, instance = identify_instance(content, actor)
            item["ReferencedSOPClassUID"] = instance.sop_class_uid
            item["ReferencedSOPInstanceUID"] = instance.uid
            self._check_permitted(instance)
            receipt = node.receive(content, source=actor, live=True, may_spool=True)
        except Exception as error:  # the other objects may be valid
            status = report_failure(error, actor)
            is_unsupported = isinstance(error, UnsupportedSyntaxError)
            code = _TRANSFER_SYNTAX_NOT_SUPPORTED if is_unsupported else status.code
            self._add_status(self.failed, item, code, status.error_message)
            return
        if receipt.outcome == "aside":
            message = "kept aside: it contradicts what is stored"
            self._add_status(self.stored, item, _QUARANTINED, message)
        elif receipt.outcome == "excluded":
            message = "not stored: the patient or study is on the exclusion list"
            self._add_status(self.stored, item, StatusCode.ELEMENTS_DISCARDED, message)
        else:
            uids = instance.study_uid, instance.series_uid, instance.uid
            item["RetrieveURL"] = json_model.build_resource_url(self.context.request, *uids)
            self.stored.append(build_json_dataset(item))

    def build_response(self) -> DicomJsonResponse:
        if self.stored:
            status = 202 if self.codes else 200
        elif self.failed:
            status = 403 if self.codes == {StatusCode.NOT_AUTHORISED} else 409
        else:
            raise InputError("the upload holds no object")
        sequences = {"ReferencedSOPSequence": self.stored, "FailedSOPSequence": self.failed}
        return DicomJsonResponse(build_json_dataset(sequences), status)

    def _check_permitted(self, instance: Instance) -> None:
        if not self.context.is_administrator and instance.sop_class_uid not in _MARK_SOP_CLASSES:
            self.context.audit_refusal(message := "a reader may store only marks")
            raise DimseError(StatusCode.NOT_AUTHORISED, message)
        if self.context.request.path_params.get("study") not in (None, instance.study_uid):
            raise InputError("the object is of another study than the URL names")

    def _add_status(
        self, sequence: list[JsonObject], item: dict[str, str], code: int, message: str
    ) -> None:
        self.codes.add(code)
        keyword = "FailureReason" if sequence is self.failed else "WarningReason"
        status = {keyword: str(int(code)), "ErrorComment": message}
        sequence.append(build_json_dataset(item | status))


class _PartCollector:
    """Collects the parts of a body. A part over `max_bytes` is discarded, and appears as None."""

    def __init__(self, max_bytes: int) -> None:
        self.completed: list[bytes | None] = []
        self.has_ended = False
        self._max_bytes = max_bytes
        self._part: BytesIO | None = BytesIO()

    def add_data(self, data: bytes, start: int = 0, end: int | None = None) -> None:
        if self._part:
            self._part.write(memoryview(data)[start:end])
            if self._part.tell() > self._max_bytes:
                self._part = None

    def end_part(self) -> None:
        self.completed.append(self._part.getvalue() if self._part else None)
        self._part = BytesIO()

    def finish(self) -> None:
        self.has_ended = True


async def _iterate_files(request: Request, max_bytes: int) -> AsyncIterator[bytes | None]:
    """Yield each file once it is complete. No more is read until the caller resumes."""
    media_type, options = parse_options_header(request.headers.get("content-type"))
    part_type = options.get(b"type", b"application/dicom").lower()
    parts = _PartCollector(max_bytes)
    if media_type.lower() == b"application/dicom":
        async for chunk in request.stream():
            parts.add_data(chunk)
        parts.end_part()
        yield parts.completed.pop()
        return
    if (media_type.lower(), part_type) != (b"multipart/related", b"application/dicom"):
        raise HTTPException(415, 'send multipart/related; type="application/dicom"')
    if not options.get(b"boundary"):
        raise InputError("the Content-Type names no boundary")
    try:
        parser = MultipartParser(
            options[b"boundary"],
            {"on_part_data": parts.add_data, "on_part_end": parts.end_part, "on_end": parts.finish},
        )
        async for chunk in request.stream():
            parser.write(chunk)
            while parts.completed:
                yield parts.completed.pop(0)
    except FormParserError as error:
        raise InputError("the body is not well-formed multipart") from error
    if not parts.has_ended:
        raise InputError("the body ends before its closing boundary")
