"""Fitted models: named plain arrays in `.npz` files, shipped or a site's own."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import InputError
from retrieval.paths import exists

FORMAT_VERSION = 1
SHIPPED_MODEL_DIRECTORY = Path(__file__).parent / "models"

type ModelArrays = Mapping[str, NDArray[Any]]
type NamedModels = dict[str, ModelArrays]


def save_model(path: Path, model: ModelArrays) -> None:
    arrays: dict[str, Any] = {**model, "format_version": np.array(FORMAT_VERSION)}
    np.savez_compressed(path, allow_pickle=False, **arrays)


def load_model(path: Path) -> ModelArrays:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            model = dict(arrays)
        version = int(model.pop("format_version"))
    except (OSError, ValueError, KeyError, EOFError, TypeError, BadZipFile) as error:
        # NumPy's own message would advise loading the file as a pickle.
        raise InputError(f"{path} is not a readable model file: replace or remove it") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has model format {version}, which needs a newer release")
    return model


def get_reference_site(model: ModelArrays) -> str:
    """Return the `DescriptorSpace.reference_site` that `model` records, if any."""
    return str(model.get("reference_site", ""))


def hash_arrays(*arrays: NDArray[Any]) -> str:
    """Return 12 hexadecimal digits hashed from the values of `arrays`, for a method's version."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]


@dataclass(frozen=True)
class ModelSource:
    """Finds a model by name: in `fitted`, as `directory/<name>.npz`, or else the shipped one."""

    directory: Path | None = None
    fitted: Mapping[str, ModelArrays] = field(default_factory=dict)

    def __getitem__(self, name: str) -> ModelArrays:
        if name in self.fitted:
            return self.fitted[name]
        if self.directory and exists(path := self.directory / f"{name}.npz"):
            return load_model(path)
        return load_model(SHIPPED_MODEL_DIRECTORY / f"{name}.npz")
