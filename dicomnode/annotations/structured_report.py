"""Marks in a structured report: TID 1500 as any library writes it, and CAD findings.

The content tree is traversed, not matched to a template, since writers put the same coordinates
in a group, under a measurement or under a finding, and often omit the template identifier.
"""

import re
from dataclasses import dataclass, field, replace

from pydicom import Dataset

from dicomnode.annotations import references, semantics, shapes
from dicomnode.annotations.collector import MarkCollector, require_items
from dicomnode.annotations.limits import check_limit
from dicomnode.annotations.model import MarkShape, MarkSource
from dicomnode.annotations.references import EvidenceIndex, ReferencedInstance, read_references
from dicomnode.annotations.semantics import ConceptCode, MarkDescription, read_code
from dicomnode.annotations.shapes import PointArray
from dicomnode.dicom.sop_classes import ANNOTATION_KIND_BY_SOP_CLASS
from dicomnode.dicom.values import get_first_item, get_floats, get_integer, get_items, get_string
from dicomnode.util.grouping import group_by

_MEASUREMENT_GROUP, _SHORT_LABEL = "125007", "125309"
_FINDINGS = {"121071", "111059", "111015"}  # Finding, and CAD's single and composite findings
_FINDING_MODIFIER = "112024"  # Single Image Finding Modifier: which "Abnormal opacity" it is
_FIELD_BY_CONCEPT = {
    **dict.fromkeys([*_FINDINGS, _FINDING_MODIFIER], "finding"),
    "276214006": "category",
    "363698007": "site",
}
_TRACKING_NAME, _TRACKING_UID = "112039", "112040"
_SOURCE_SERIES, _ROI_NUMBER, _CENTRE, _NORMALITY = "121232", "130489", "111010", "121402"
_COMMENT, _NORMAL, _NOT_FOR_PRESENTATION = "121106", "17621005", "111152"
_IMAGE_LIBRARIES = {"111028", "126200"}
_TOOL = re.compile(r"^\S+:(\w+)$")  # as in Cornerstone3DTools@^0.1.0:Length
_KEY_IMAGE_TOOL = re.compile(r":KeyImage(:Series)?$")  # its point is a placeholder at (0, 0)
_CAD_NON_FINDINGS = {"111101", "112238"}  # Image Quality, Anatomic non-colon
# Reference Points, Reference Point and Reference Geometry
_AUXILIARY_CONCEPTS = {("DCM", "122438"), ("DCM", "122611"), ("DCM", "128773")}
_AUXILIARY_MEANING = re.compile(
    r"""(label|text|caption|annotation)\s*(box\s*)?(position|anchor) | text\s*box | control\s*point
    | reference\s*(point|line|plane|geometry) | landmark | fiducial | iso-?cent | cent(er|re)\s*line
    | field\s*of\s*view""",
    re.IGNORECASE | re.VERBOSE,
)
_LOCATING_RELATIONSHIPS = {"CONTAINS", "INFERRED FROM", ""}
_ANGLE_NAME = re.compile(r"\b(cobb)?angle|calibration", re.IGNORECASE)
_ANGLE_UNITS = {"deg", "rad"}  # UCUM
_MAX_ANGLE_POINTS = 4  # a Cobb angle's two lines


@dataclass(frozen=True, eq=False)
class _NumericItem:
    """A NUM content item."""

    name: ConceptCode
    is_angle: bool  # or a calibration


@dataclass(frozen=True, eq=False)
class _CoordinateItem:
    """A SCOORD or SCOORD3D content item, and the measurement that it is nested in."""

    item: Dataset
    name: ConceptCode
    measurement: _NumericItem | None

    @property
    def graphic_type(self) -> str:
        return get_string(self.item, "GraphicType").upper()

    @property
    def is_private_point(self) -> bool:
        is_point = self.graphic_type in ("POINT", "MULTIPOINT")
        return is_point and bool(self.name.value) and not self.name.is_standard


@dataclass
class _FindingGroup:
    """What the content tree holds about one finding."""

    is_one_finding: bool  # rather than a heading over unrelated measurements
    observer: MarkSource | None  # None where the document does not state it
    description: MarkDescription = field(default_factory=MarkDescription)
    tool: str = ""
    series_uid: str = ""
    skip_reason: str = ""
    roi_number: int | None = None
    tracking_uids: list[str] = field(default_factory=list)
    figures: list[_CoordinateItem] = field(default_factory=list)
    angle_flags: set[bool] = field(default_factory=set)  # of measurements without coordinates
    images: list[ReferencedInstance] = field(default_factory=list)
    segments: list[tuple[ReferencedInstance, int | None]] = field(default_factory=list)
    children: list[_FindingGroup] = field(default_factory=list)


def read_structured_report(document: Dataset, collector: MarkCollector) -> None:
    listed = references.read_study_references(document, "CurrentRequestedProcedureEvidenceSequence")
    listed += references.read_study_references(document, "PertinentOtherEvidenceSequence")
    evidence = EvidenceIndex(get_string(document, "StudyInstanceUID"), listed)
    root = _FindingGroup(is_one_finding=False, observer=semantics.find_document_source(document))
    _collect_content(document, None, root, collector, depth=1)
    for number, group in enumerate(_flatten_groups(root), 1):
        group.description = replace(group.description, source=group.observer or "reader")
        description = group.description
        reason = group.skip_reason or description.get_measurement_skip_reason()
        if not group.figures and not group.segments:
            reason = "no coordinates"
        if reason:
            collector.skip_part(number, reason)
            continue
        for reference, segment in group.segments:
            target = evidence.build_segment_target(reference)
            segment = group.roi_number if segment is None else segment
            collector.add_mark(description.build_mark(target, (), group.tracking_uids, segment))
        if not group.segments:
            _add_figures(document, group, number, evidence, collector)


def _collect_content(
    parent: Dataset,
    measurement: _NumericItem | None,
    group: _FindingGroup,
    collector: MarkCollector,
    depth: int,
) -> None:
    children = require_items(parent, "ContentSequence")
    check_limit("levels of nesting", depth)
    collector.count_work("content items", len(children))
    for item in children:
        value_type, name = get_string(item, "ValueType"), read_code(item, "ConceptNameCodeSequence")
        if value_type in ("SCOORD", "SCOORD3D"):
            if not _is_auxiliary(item, name, parent):
                group.figures.append(_CoordinateItem(item, name, measurement))
            continue
        if name.value in _IMAGE_LIBRARIES:
            continue
        owner, own_measurement = group, measurement
        # A finding is a modifier inside a group, but elsewhere it may hold its own coordinates.
        has_own_coordinates = name.value in _FINDINGS and _has_coordinates(item)
        if value_type == "CONTAINER" or (has_own_coordinates and not group.is_one_finding):
            observer = semantics.find_context_source(item, group.observer)
            owner = _FindingGroup(name.value == _MEASUREMENT_GROUP or has_own_coordinates, observer)
            group.children.append(owner)
        elif value_type == "NUM":
            own_measurement = _read_numeric_item(item, name)
            if not _has_coordinates(item):
                group.angle_flags.add(own_measurement.is_angle)
        _apply_item(item, value_type, name, owner)
        _collect_content(item, own_measurement, owner, collector, depth + 1)


def _is_auxiliary(item: Dataset, name: ConceptCode, parent: Dataset) -> bool:
    """Return whether coordinates only serve the display, such as a label's position."""
    if (name.scheme, name.value) in _AUXILIARY_CONCEPTS or _AUXILIARY_MEANING.search(name.meaning):
        return True
    is_under_text = get_string(parent, "ValueType") == "TEXT"
    is_label = is_under_text and read_code(parent, "ConceptNameCodeSequence").value not in _FINDINGS
    return is_label and get_string(item, "RelationshipType") not in _LOCATING_RELATIONSHIPS


def _read_numeric_item(item: Dataset, name: ConceptCode) -> _NumericItem:
    unit = read_code(get_first_item(item, "MeasuredValueSequence"), "MeasurementUnitsCodeSequence")
    return _NumericItem(name, unit.value in _ANGLE_UNITS or bool(_ANGLE_NAME.search(name.meaning)))


def _has_coordinates(item: Dataset) -> bool:
    children = get_items(item, "ContentSequence")
    return any(get_string(child, "ValueType").startswith("SCOORD") for child in children)


def _apply_item(item: Dataset, value_type: str, name: ConceptCode, group: _FindingGroup) -> None:
    """Record in `group` what one content item states about it."""
    if value_type == "CODE":
        value, attribute = read_code(item, "ConceptCodeSequence"), _FIELD_BY_CONCEPT.get(name.value)
        is_unset = attribute and not getattr(group.description, attribute).value
        if attribute == "finding" and value.value in _CAD_NON_FINDINGS:
            group.skip_reason = "a CAD remark on image quality or anatomy, not a lesion"
        elif attribute and (is_unset or name.value == _FINDING_MODIFIER):
            group.description = replace(group.description, **{attribute: value})  # type: ignore[arg-type]
        elif (name.value, value.value) == (_NORMALITY, _NORMAL):
            group.description = replace(group.description, is_normal=True)
        elif value.value == _NOT_FOR_PRESENTATION:
            group.skip_reason = "a CAD candidate that is not to be shown"
    elif value_type == "TEXT":
        text = get_string(item, "TextValue")
        if name.value == _TRACKING_NAME:
            group.is_one_finding = True
            group.tool = group.tool or "".join(_TOOL.findall(text))
            if _KEY_IMAGE_TOOL.search(text):
                group.skip_reason = "a key image, not a lesion"
        elif name.value in _FINDINGS or (name.value == _COMMENT and group.tool):  # a label
            group.description = replace(group.description, name=text)
        elif name.value == _SHORT_LABEL and group.is_one_finding:
            group.description = replace(group.description, name=group.description.name or text)
        elif name.value == _ROI_NUMBER:
            group.roi_number = get_integer(item, "TextValue")
    elif value_type == "UIDREF":
        if name.value == _TRACKING_UID:
            group.is_one_finding = True
            group.tracking_uids.append(get_string(item, "UID"))
        elif name.value == _SOURCE_SERIES:
            group.series_uid = get_string(item, "UID")
    elif value_type in ("IMAGE", "COMPOSITE"):
        sop = get_first_item(item, "ReferencedSOPSequence")
        numbers: list[int | None] = [*map(int, get_floats(sop, "ReferencedSegmentNumber"))]
        for reference in read_references(item, "ReferencedSOPSequence")[:1]:
            kind = ANNOTATION_KIND_BY_SOP_CLASS.get(reference.sop_class_uid)
            if kind in ("segmentation", "structures"):
                group.segments += [(reference, number) for number in numbers or [None]]
            elif value_type == "IMAGE":
                group.images.append(reference)


def _flatten_groups(group: _FindingGroup) -> list[_FindingGroup]:
    """Return the groups that are findings, each with what it inherits from its ancestors."""
    findings = []
    if group.is_one_finding and (group.figures or group.segments or not group.children):
        findings.append(group)
    elif group.figures or group.segments:
        by_measurement = group_by(group.figures, lambda figure: figure.measurement)
        findings += [replace(group, figures=figures) for figures in by_measurement] or [group]
    for child in group.children:
        outer, own = group.description, child.description
        child.description = replace(own, site=own.site if own.site.value else outer.site)
        if group.is_one_finding:
            child.tracking_uids += group.tracking_uids
            if not own.finding.value:
                child.description = replace(child.description, finding=outer.finding)
        findings += _flatten_groups(child)
    return findings


def _add_figures(
    document: Dataset,
    group: _FindingGroup,
    number: int,
    evidence: EvidenceIndex,
    collector: MarkCollector,
) -> None:
    """Add the group's figures as one mark for each series or frame of reference they lie in."""
    by_target: dict[tuple[str, str], tuple[list[MarkShape], list[ReferencedInstance]]] = {}
    # A point with a private concept name counts only if no other coordinates locate the finding.
    for entry in [entry for entry in group.figures if not entry.is_private_point] or group.figures:
        item = entry.item
        try:
            axis_count = 3 if get_string(item, "ValueType") == "SCOORD3D" else 2
            points = shapes.read_points(item, "GraphicData", axis_count, collector)
            if _is_angle(entry, points, group):
                collector.skip_part(number, "an angle or a calibration, not a lesion")
                continue
            if not len(points):
                collector.skip_part(number, "no coordinates")
                continue
            is_centre = entry.measurement and entry.measurement.name.value == _CENTRE
            is_arrow = "arrow" in group.tool.lower() or (is_centre and len(points) == 2)
            figure = shapes.build_shape("POINT" if is_arrow else entry.graphic_type, points)
            if axis_count == 3:
                collector.count_work("figures")
                frame_uid = get_string(item, "ReferencedFrameOfReferenceUID")
                by_target.setdefault((frame_uid, ""), ([], group.images))[0].append(figure)
            else:
                selected = _list_selected_images(document, item)
                if not selected and len(group.images) != 1:
                    raise shapes.MalformedShapeError("coordinates that name no image")
                for image in map(evidence.resolve_reference, selected or group.images):
                    figures, images = by_target.setdefault(("", image.series_uid), ([], []))
                    figures += references.attach_to_frames(figure, image, collector)
                    images.append(image)
        except shapes.MalformedShapeError as error:
            collector.skip_part(number, str(error), problem=True)
    for (frame_uid, _), (figures, images) in by_target.items():
        if target := evidence.build_target(images, frame_uid, group.series_uid):
            collector.add_mark(group.description.build_mark(target, figures, group.tracking_uids))
        else:
            collector.skip_part(number, references.OTHER_MODALITY)


def _is_angle(entry: _CoordinateItem, points: PointArray, group: _FindingGroup) -> bool:
    """Return whether coordinates are the arms of an angle, or a calibration.

    A region or a diameter may have its orientation measured too, and is then no angle.
    """
    if _ANGLE_NAME.search(group.tool):
        return True
    if entry.measurement:
        return entry.measurement.is_angle
    if entry.graphic_type not in ("POLYLINE", "MULTIPOINT") or len(points) > _MAX_ANGLE_POINTS:
        return False
    angle_flags = {
        _read_numeric_item(child, read_code(child, "ConceptNameCodeSequence")).is_angle
        for child in get_items(entry.item, "ContentSequence")
        if get_string(child, "ValueType") == "NUM"
    } or group.angle_flags
    return True in angle_flags and (len(points) == 3 or False not in angle_flags)


def _list_selected_images(document: Dataset, figure: Dataset) -> list[ReferencedInstance]:
    """Return the images that a SCOORD is selected from: its children, or by reference."""
    images = []
    for item in get_items(figure, "ContentSequence"):
        if path := get_floats(item, "ReferencedContentItemIdentifier"):
            item = document
            for position in map(int, path[1:]):  # the root is 1
                children = get_items(item, "ContentSequence")
                item = children[position - 1] if 0 < position <= len(children) else Dataset()
        images += read_references(item, "ReferencedSOPSequence")
    return images
