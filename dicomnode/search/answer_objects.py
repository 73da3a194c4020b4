"""Renders the objects of an answer on demand. One `VirtualInstance` always gives the same bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import islice
from typing import TYPE_CHECKING

from dicomnode.dicom.provenance import MEASUREMENT_CLASSES
from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import Answer, Case, Hit
from dicomnode.node import Node
from dicomnode.rendering.wording import list_tile_hits
from dicomnode.storage.admission import get_header_identity
from dicomnode.storage.answers import VirtualInstance
from dicomnode.storage.cases import get_stack
from dicomnode.storage.catalogue import PATIENT_KEYWORDS, STUDIES, is_rejected
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.screening import check_hits_eligible, check_patient_undisputed
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.errors import InputError
from retrieval.geometry import Box

if TYPE_CHECKING:
    from PIL.Image import Image
    from pydicom import Dataset

    from dicomnode.rendering.display import Scene


_MIN_AXIAL_COSINE = 0.85  # the cosine of the steepest gantry tilt


@dataclass(frozen=True)
class RenderInput:
    """The picklable input from which a worker draws a case."""

    case: Case
    ct: Stack
    pet: Stack | None
    reader: InstanceReader
    study_attributes: dict[str, str] = field(default_factory=dict)  # by keyword

    @classmethod
    def from_case(
        cls, store: Store, txn: Txn, case: Case, *, whole_ct: bool = False
    ) -> RenderInput:
        """Unless `whole_ct` is set, the CT is cut to the displayed slice and its neighbours."""
        if any(is_rejected(txn, image.sop_instance_uid) for image in case.images):
            raise InputError("a rejection note has withdrawn the case's images")
        ct = get_stack(txn, case.series_uid, case.phase)
        if not whole_ct and (slice_index := _find_displayed_slice(ct, case)) is not None:
            ct = replace(ct, slices=ct.slices[max(slice_index - 1, 0) : slice_index + 2])
        pet = get_stack(txn, case.pet_series_uid, case.pet_phase) if case.kind != "lesion" else None
        reader = InstanceReader.from_stacks(store, txn, *filter(None, (ct, pet)))
        return cls(case, ct, pet, reader, STUDIES.require(txn, case.study_uid).attributes)

    def load_scene(self) -> Scene:
        from dicomnode.imaging.volume import load_slice, load_volume
        from dicomnode.rendering.display import Scene, get_display_region

        centre = Box(self.case.centre, self.case.centre)
        margin_mm = [width / 2 for width in get_display_region(self.case).widths]
        if (slice_index := _find_displayed_slice(self.ct, self.case)) is not None:
            ct = load_slice(self.ct, slice_index, self.reader.read_image)
        else:
            ct = load_volume(self.ct, self.reader.read_image, centre, margin_mm)
        suv = load_volume(self.pet, self.reader.read_image, centre, margin_mm) if self.pet else None
        return Scene(ct, suv, self.case)

    def read_header(self) -> Dataset:
        """Return the header for a new object, with any patient correction that its image lacks."""
        slice_index = _find_displayed_slice(self.ct, self.case)
        image = self.case.images[0] if slice_index is None else self.ct.slices[slice_index].image
        header = self.reader.read_header(image.sop_instance_uid)
        if get_header_identity(header) != PatientIdentity.from_attributes(self.study_attributes):
            for keyword in PATIENT_KEYWORDS:
                setattr(header, keyword, self.study_attributes.get(keyword, ""))
            header.pop("IssuerOfPatientIDQualifiersSequence", None)
        return header


def render_instance(node: Node, instance: VirtualInstance) -> bytes:
    """Return `instance` as a DICOM file in Explicit VR Little Endian.

    Raises InputError if one of its cases has since been excluded, disputed or rejected.
    """
    answer, hit = instance.answer, instance.hit
    with node.store.read() as txn:
        check_hits_eligible(txn, node.store.exclusions.load(), answer)
        check_patient_undisputed(txn, instance.study_uid)
        cases = [hit.case if hit and instance.kind == "hit" else answer.query]
        if hit and instance.kind == "card":
            cases += _list_card_cases(hit)
        elif instance.kind == "summary":
            cases += _list_summary_cases(answer)
        inputs = [RenderInput.from_case(node.store, txn, case) for case in cases]
        if instance.kind in MEASUREMENT_CLASSES:  # they read the geometry of every slice
            inputs = [replace(inputs[0], ct=get_stack(txn, cases[0].series_uid, cases[0].phase))]
    return node.foreground_workers.call(_render_instance_in_worker, instance, inputs)


def render_contact_sheet(node: Node, answer: Answer) -> bytes:
    """Return all the cards of `answer` as one PNG. Raises as `render_instance` does."""
    cases = [case for hit in answer.hits for case in _list_card_cases(hit)]
    inputs = _collect_inputs(node.store, answer, cases)
    return node.foreground_workers.call(_render_sheet_in_worker, answer, inputs)


def render_summary_png(node: Node, answer: Answer) -> bytes:
    """Return the summary image of `answer` as a PNG. Raises as `render_instance` does."""
    inputs = _collect_inputs(node.store, answer, _list_summary_cases(answer))
    return node.foreground_workers.call(_render_summary_in_worker, answer, inputs)


def _list_card_cases(hit: Hit) -> list[Case]:
    return [hit.case, *(scan.case for scan in hit.later_scans)]


def _list_summary_cases(answer: Answer) -> list[Case]:
    """Return the cases of the grid, and last the prior's, if there is one."""
    prior_cases = [answer.prior.case] if answer.prior else []
    return [*(hit.case for hit in list_tile_hits(answer)), *prior_cases]


def _collect_inputs(store: Store, answer: Answer, others: Sequence[Case]) -> list[RenderInput]:
    with store.read() as txn:
        check_hits_eligible(txn, store.exclusions.load(), answer)
        return [RenderInput.from_case(store, txn, case) for case in (answer.query, *others)]


def _find_displayed_slice(ct: Stack, case: Case) -> int | None:
    """Return the index of the marked or else the central slice; None to reformat the scan."""
    if case.kind == "lesion" and case.marked_image:
        for index, stack_slice in enumerate(ct.slices):
            if case.marked_image in (stack_slice.image, *stack_slice.twins):
                return index
    normal = layout.compute_normal(ct.orientation)
    if abs(normal[2]) < _MIN_AXIAL_COSINE:
        return None
    return int(abs(layout.compute_depths(ct) - normal @ case.centre).argmin())


def _render_instance_in_worker(instance: VirtualInstance, inputs: list[RenderInput]) -> bytes:
    """`inputs` has the case in the instance's own study, and then the others that it shows."""
    from dicomnode.dicom.building import encode_file
    from dicomnode.rendering import dicom_objects, measurement_objects
    from dicomnode.rendering.card import draw_card

    answer, hit, header = instance.answer, instance.hit, inputs[0].read_header()
    if instance.kind == "summary":
        summary = _draw_summary(answer, inputs)
        return encode_file(dicom_objects.build_summary_instance(answer, summary, header))
    if instance.kind == "sr":
        return encode_file(measurement_objects.build_report(answer, inputs[0].ct, header))
    if instance.kind == "seg":
        return encode_file(measurement_objects.build_segmentation(answer, inputs[0].ct, header))
    if hit is None:
        return encode_file(dicom_objects.build_answer_kos(answer, header))
    if instance.kind == "hit":
        return encode_file(dicom_objects.build_hit_kos(answer, hit, header))
    card = draw_card(answer, hit, *map(RenderInput.load_scene, inputs))
    return encode_file(dicom_objects.build_card_instance(answer, hit, card, header))


def _render_sheet_in_worker(answer: Answer, inputs: list[RenderInput]) -> bytes:
    from dicomnode.rendering.card import draw_card, draw_contact_sheet

    scenes = map(RenderInput.load_scene, inputs)
    query_scene = next(scenes)
    cards = [
        draw_card(answer, hit, query_scene, *islice(scenes, len(_list_card_cases(hit))))
        for hit in answer.hits
    ]
    return _encode_png(draw_contact_sheet(cards))


def _render_summary_in_worker(answer: Answer, inputs: list[RenderInput]) -> bytes:
    return _encode_png(_draw_summary(answer, inputs))


def _draw_summary(answer: Answer, inputs: list[RenderInput]) -> Image:
    from dicomnode.rendering.summary import draw_summary

    query_scene, *hit_scenes = map(RenderInput.load_scene, inputs)
    prior_scene = hit_scenes.pop() if answer.prior else None
    return draw_summary(answer, query_scene, hit_scenes, prior_scene)


def _encode_png(image: Image) -> bytes:
    buffer = BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
