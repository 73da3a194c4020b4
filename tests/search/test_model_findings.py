"""A model's finding is stored and shown as model-made."""

from io import BytesIO

from pydicom import dcmread
from pydicom.uid import ChestCADSRStorage

from dicomnode.models import Label
from dicomnode.search.answer_objects import render_instance
from dicomnode.search.summary import summarise_answer
from dicomnode.storage.answers import iterate_virtual_instances
from tests.local_node import create_marked_study


def test_a_models_finding_is_named_so_in_every_object_and_in_json(node):
    query_study, *_ = node.add_marked_study("asks about a model's lesion")
    study, images, document, _ = create_marked_study("model-made")
    document.SOPClassUID = document.file_meta.MediaStorageSOPClassUID = ChestCADSRStorage
    node.send(*images, document)
    lesions = [*node.list_lesions(query_study), *node.list_lesions(study)]
    assert [lesion.case.source for lesion in lesions] == ["reader", "model"]

    answer = node.search_similar(query_study.uid, count=1)
    [hit] = answer.hits
    assert hit.label == hit.card_label == Label("Nodule", "model", "lesion")
    with node.store.read() as txn:
        assert summarise_answer(txn, answer).hits[0].label.source == "model"
    kos, card, *_ = (
        dcmread(BytesIO(render_instance(node.node, p))) for p in iterate_virtual_instances(answer)
    )
    kos_text = " ".join(item.get("TextValue", "") for item in kos.ContentSequence)
    for text in (kos_text, card.ImageComments):
        assert "Nodule (model-made finding, lesion)" in text
