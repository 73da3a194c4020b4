import retrieval
from benchmarks.cohort import FAMILIES, CohortStudy, count_origins_in_tumour
from benchmarks.cohort_painting import paint_petct
from benchmarks.cohort_shapes import compute_similarities, read_chest_masks
from tests.prerequisites import require_data


def test_experiment_covers_every_petct_method():
    listed = {name for name, entry in retrieval.METHODS.items() if entry.kind == "petct"}
    assert {method.name for family in FAMILIES for method in family} == listed


def test_origin_is_in_tumours_of_real_shape():
    paths = sorted(require_data("lung-masks").glob("*.nii.gz"))[10::60]
    shapes = [read_chest_masks(path, path.name) for path in paths]
    studies = [
        CohortStudy.from_volumes(*paint_petct(shape, seed), FAMILIES[:1])
        for seed, shape in enumerate(shapes)
    ]
    assert count_origins_in_tumour(shapes, studies) == len(shapes)
    assert compute_similarities([shapes[0], shapes[0]]).pairs == {(0, 1): 100}
