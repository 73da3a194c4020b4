import pytest

from retrieval.cases.columns import BOX_COLUMNS
from tests import nifti_files
from tests.retrieval.balls import make_ball


@pytest.fixture(scope="session")
def save_nifti():
    return nifti_files.save_nifti


@pytest.fixture(scope="session")
def lesions(tmp_path_factory, save_nifti):
    """Twenty synthetic balls in lung, whose class shows in their density and not in their size."""
    directory, rows = tmp_path_factory.mktemp("lesions"), []
    for n in range(20):
        ct, box = make_ball(5 + n // 2 * 0.6, (40, -500)[n % 2], seed=n)
        row = {"image": save_nifti(ct, directory / f"{n}.nii"), "patient": f"SYN{n:03}"}
        row |= dict(zip(BOX_COLUMNS, box.low + box.high, strict=True))
        rows.append(row | {"label": ("solid", "faint")[n % 2]})
    return rows


@pytest.fixture
def rows(lesions):
    return [dict(row) for row in lesions]


@pytest.fixture
def write_table(tmp_path):
    return lambda rows, name="cases.csv": nifti_files.write_table(tmp_path / name, rows)
