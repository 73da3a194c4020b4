"""WADO-RS: objects as files, metadata, frames and rendered images."""

from collections.abc import Generator
from io import BytesIO
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Path, Query, Request, Response

from dicomnode.dicom.matching import QueryKeys
from dicomnode.node import Node
from dicomnode.search import browse
from dicomnode.search.answer_objects import render_instance
from dicomnode.search.browse import InstanceRecord
from dicomnode.search.outgoing import OutgoingInstance, find_and_restore_instances, locate_file
from dicomnode.storage.cases import UNDECODABLE_FILES
from dicomnode.storage.catalogue import Instance
from dicomnode.util.errors import NotFoundError
from dicomnode.web.context import ReaderContext, RequestContext
from dicomnode.web.dicomweb import frames, json_model, metadata, negotiation, rendering, streaming
from dicomnode.web.dicomweb.frames import ObjectSource
from dicomnode.web.dicomweb.negotiation import DEFAULT_SYNTAX, DICOM_MEDIA_TYPE, OCTET_STREAM
from dicomnode.web.dicomweb.streaming import ResponsePart, build_multipart_response, spool_content

_STUDY = "/studies/{study}"
_SERIES = _STUDY + "/series/{series}"
_INSTANCE = _SERIES + "/instances/{instance}"
_HEADERS_PER_CALL = 100  # so that a long series does not keep a worker from other callers
_IMAGE_FORMATS = {"image/jpeg": "JPEG", "image/png": "PNG", "image/gif": "GIF"}
_THUMBNAIL_PX = (128, 128)
_NUMBER = r"[0-9]{1,9}(\.[0-9]{1,20})?"
_WINDOW = rf"^(-?{_NUMBER},{_NUMBER}(,(linear|linear-exact|sigmoid))?)?$"

FrameNumbers = Annotated[str, Path(pattern=r"^[0-9]{1,9}(,[0-9]{1,9})*$", description="From 1")]
HexTag = Annotated[str, Path(pattern="^[0-9A-Fa-f]{8}$")]

router = APIRouter(tags=["DICOMweb"], default_response_class=Response)


@router.get(_STUDY, name="retrieve")
@router.get(_SERIES, name="retrieve")
@router.get(_INSTANCE, name="retrieve")
def retrieve_instances(context: ReaderContext) -> Response:
    """Return DICOM files: as stored with `transfer-syntax=*`, else in Explicit VR Little Endian."""
    node, request, records = context.node, context.request, _require_records(context)
    accepted = [r for r in negotiation.parse_accept(request) if r.accepts(DICOM_MEDIA_TYPE)]
    stored_syntaxes = (OutgoingInstance.from_record(node, r).transfer_syntax_uid for r in records)
    syntaxes = [negotiation.select_file_syntax(accepted, syntax) for syntax in stored_syntaxes]
    context.audit_action("retrieve", studies=[records[0].study_uid], objects=len(records))

    def create_part(record: InstanceRecord, syntax: str) -> ResponsePart:
        file = _open_object(node, record, syntax)
        return ResponsePart(DICOM_MEDIA_TYPE, syntax, _build_url(request, record), file)

    parts = map(create_part, records, syntaxes, strict=True)
    is_single_part = accepted[0].media_type == DICOM_MEDIA_TYPE and not accepted[0].is_multipart
    if is_single_part and "instance" in request.path_params:
        return streaming.build_single_part_response(next(parts))
    return build_multipart_response(DICOM_MEDIA_TYPE, parts)


@router.get(_STUDY + "/metadata", name="metadata")
@router.get(_SERIES + "/metadata", name="metadata")
@router.get(_INSTANCE + "/metadata", name="metadata")
def retrieve_metadata(
    context: ReaderContext, identify: json_model.IdentifyParameter = True
) -> Response:
    """Return the objects' headers."""
    negotiation.require_json(context.request)
    records = _require_records(context)
    context.audit_view(records[0].study_uid)
    mask = None if identify else metadata.load_mask(context.store, records[0].study_uid)

    def generate_chunks() -> Generator[bytes]:
        for start in range(0, len(records), _HEADERS_PER_CALL):
            batch = records[start : start + _HEADERS_PER_CALL]
            urls = [_build_url(context.request, record) for record in batch]
            sources = [_create_source(context.node, record) for record in batch]
            chunk = context.workers.call(metadata.encode_headers, sources, urls, mask)
            yield (b"," if start else b"[") + chunk
        yield b"]"

    return streaming.ChunkedResponse(generate_chunks(), json_model.DICOM_JSON)


@router.get(_INSTANCE + "/frames/{numbers}")
def retrieve_frames(numbers: FrameNumbers, context: ReaderContext) -> Response:
    """Return frames: as stored with `transfer-syntax=*` or their own media type, else decoded."""
    [image] = _require_records(context)
    frame_count = _count_frames(context.node, image)
    indices = [_get_frame_index(int(number), frame_count) for number in numbers.split(",")]
    syntax = OutgoingInstance.from_record(context.node, image).transfer_syntax_uid
    media_type = negotiation.select_frame_type(context.request, syntax)
    read_frame = frames.read_compressed_frame
    if media_type == OCTET_STREAM:
        read_frame, syntax = frames.read_uncompressed_frame, DEFAULT_SYNTAX
    source, url = _create_source(context.node, image), _build_url(context.request, image)
    context.audit_view(image.study_uid)

    def create_part(index: int) -> ResponsePart:
        file = spool_content(context.store, context.workers.call(read_frame, source, index))
        return ResponsePart(media_type, syntax, f"{url}/frames/{index + 1}", file)

    return build_multipart_response(media_type, map(create_part, indices))


@router.get(_INSTANCE + "/bulk/{tag}", name="bulk_data")
def retrieve_bulk_data(tag: HexTag, context: ReaderContext) -> Response:
    """Return the value that a BulkDataURI names, uncompressed."""
    [record] = _require_records(context)
    negotiation.select_frame_type(context.request, DEFAULT_SYNTAX)
    context.audit_view(record.study_uid)
    source = _create_source(context.node, record)
    value = context.workers.call(metadata.read_bulk_value, source, int(tag, 16))
    if value is None:
        raise NotFoundError("the object has no such bulk data")
    location = f"{_build_url(context.request, record)}/bulk/{tag.upper()}"
    part = ResponsePart(OCTET_STREAM, DEFAULT_SYNTAX, location, spool_content(context.store, value))
    return build_multipart_response(OCTET_STREAM, iter([part]))


@router.get(_STUDY + "/thumbnail", name="rendered")
@router.get(_SERIES + "/thumbnail", name="rendered")
@router.get(_INSTANCE + "/thumbnail", name="rendered")
@router.get(_INSTANCE + "/rendered", name="rendered")
@router.get(_INSTANCE + "/frames/{number:int}/thumbnail", name="rendered")
@router.get(_INSTANCE + "/frames/{number:int}/rendered", name="rendered")
def retrieve_rendered(
    context: ReaderContext,
    window: Annotated[str, Query(pattern=_WINDOW)] = "",
    viewport: Annotated[str, Query(pattern=rendering.VIEWPORT_PATTERN)] = "",
    quality: Annotated[int, Query(ge=1, le=100)] = 90,
) -> Response:
    """Render a frame: the first of an image, or of the middle image of the largest series.

    `window` is `center,width,function`. `viewport` is `width,height`, optionally followed by a
    source region `x,y,width,height`. A thumbnail defaults to 128 pixels a side.
    """
    image, request = _select_image(context), context.request
    index = _get_frame_index(
        request.path_params.get("number", 1), _count_frames(context.node, image)
    )
    media_type = negotiation.select_media_type(request, _IMAGE_FORMATS)
    size, region = rendering.parse_viewport(viewport)
    size = size or (_THUMBNAIL_PX if request.scope["path"].endswith("/thumbnail") else None)
    image_format, voi_window = _IMAGE_FORMATS[media_type], _parse_window(window)
    options = rendering.RenderOptions(image_format, voi_window, size, region, quality)
    context.audit_view(image.study_uid)
    source = _create_source(context.node, image)
    content = context.workers.call(rendering.render_frame, source, index, options)
    return Response(content, media_type=media_type)


def _select_image(context: RequestContext) -> InstanceRecord:
    """Return the image that represents the resource. One that needs no fetching is preferred."""
    keys = negotiation.get_path_uids(context.request)
    if "SOPInstanceUID" not in keys:
        series: dict[tuple[bool, bool, str], list[str]] = {}
        for match in browse.find_matches(context.store, "IMAGE", keys | {browse.AVAILABILITY: ""}):
            has_pixels = "Rows" in match and match.get("Modality") != "SEG"
            group = has_pixels, match[browse.AVAILABILITY] == "ONLINE", match["SeriesInstanceUID"]
            series.setdefault(group, []).append(match["SOPInstanceUID"])
        if series:
            uids = series[max(series, key=lambda group: (*group[:2], len(series[group])))]
            keys["SOPInstanceUID"] = uids[len(uids) // 2]
    return _require_records(context, keys)[0]


def _build_url(request: Request, record: InstanceRecord) -> str:
    return json_model.build_resource_url(request, record.study_uid, record.series_uid, record.uid)


def _require_records(
    context: RequestContext, keys: QueryKeys | None = None
) -> list[InstanceRecord]:
    """Return the objects that match `keys`, or else the path's UIDs. Raises NotFoundError."""
    keys = keys or negotiation.get_path_uids(context.request)
    if not (records := find_and_restore_instances(context.store, keys)):
        raise NotFoundError("nothing is stored under those UIDs")
    return records


def _create_source(node: Node, record: InstanceRecord) -> ObjectSource:
    if not isinstance(record, Instance):
        return ObjectSource(render_instance(node, record))
    with node.store.read() as txn:
        decode_error = UNDECODABLE_FILES.get(txn, record.file) or ""
    return ObjectSource(node.store.files.get_path(record.file), decode_error)


def _open_object(node: Node, record: InstanceRecord, syntax: str) -> BinaryIO:
    """Return a DICOM file in `syntax`. An answer's objects exist in `DEFAULT_SYNTAX` only."""
    if not isinstance(record, Instance):
        return BytesIO(render_instance(node, record))
    path = locate_file(node.store, record)
    if syntax == record.transfer_syntax_uid:
        file = path.open("rb")
        if file.read(132)[128:] == b"DICM":
            return file
        file.close()
    content = node.foreground_workers.call(metadata.load_transcoded_file, path, syntax)
    return spool_content(node.store, content)


def _count_frames(node: Node, image: InstanceRecord) -> int:
    if isinstance(image, Instance):
        text = image.attributes.get("NumberOfFrames", "")
        return max(int(text), 1) if text.isdecimal() else int("Rows" in image.attributes)
    if image.kind == "seg":
        return int(_create_source(node, image).load_header().NumberOfFrames)
    return int(image.modality == "OT")


def _get_frame_index(number: int, frame_count: int) -> int:
    if not 1 <= number <= frame_count:
        raise NotFoundError(f"unknown frame: the object has {frame_count}")
    return number - 1


def _parse_window(text: str) -> rendering.VoiWindow | None:
    if not text:
        return None
    centre, width, function, *_ = *text.split(","), "linear"
    return float(centre), float(width), function
