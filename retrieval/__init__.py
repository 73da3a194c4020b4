"""Describe CT lesions and lung PET-CTs, and find the nearest: arrays in, numbers out."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retrieval.cases.evaluation import evaluate
    from retrieval.cases.loading import Case, load_cases
    from retrieval.detection import DEFAULT_MIN_SCORE, DETECTOR_VERSION
    from retrieval.detection.detector import Detection, detect_nodules
    from retrieval.errors import InputError
    from retrieval.geometry import Box, Volume
    from retrieval.index.xtree import XTree
    from retrieval.lesion.appearance import NoduleAppearance, classify_nodule
    from retrieval.lesion.outline.measurement import Outline, measure_mask
    from retrieval.lesion.outline.segment import MarkInAirError, NoOutlineError, segment_lesion
    from retrieval.sites.classes import SITES
    from retrieval.sites.site_map import Location, SiteMap, compute_site_map, identify_site
    from retrieval.table import METHODS, method
    from retrieval.tracking.growth import assess_change
    from retrieval.tracking.search import LesionMatch, match_lesion, track_lesion


__all__ = [
    "DEFAULT_MIN_SCORE",
    "DETECTOR_VERSION",
    "METHODS",
    "SITES",
    "Box",
    "Case",
    "Detection",
    "InputError",
    "LesionMatch",
    "Location",
    "MarkInAirError",
    "NoOutlineError",
    "NoduleAppearance",
    "Outline",
    "SiteMap",
    "Volume",
    "XTree",
    "assess_change",
    "classify_nodule",
    "compute_site_map",
    "detect_nodules",
    "evaluate",
    "identify_site",
    "load_cases",
    "match_lesion",
    "measure_mask",
    "method",
    "segment_lesion",
    "track_lesion",
]

# Loaded on first use, so that NumPy and numba are imported only when needed.
_MODULE_BY_NAME = {
    "DEFAULT_MIN_SCORE": "detection",
    "DETECTOR_VERSION": "detection",
    "METHODS": "table",
    "SITES": "sites.classes",
    "Box": "geometry",
    "Case": "cases.loading",
    "Detection": "detection.detector",
    "InputError": "errors",
    "LesionMatch": "tracking.search",
    "Location": "sites.site_map",
    "MarkInAirError": "lesion.outline.segment",
    "NoOutlineError": "lesion.outline.segment",
    "NoduleAppearance": "lesion.appearance",
    "Outline": "lesion.outline.measurement",
    "SiteMap": "sites.site_map",
    "Volume": "geometry",
    "XTree": "index.xtree",
    "assess_change": "tracking.growth",
    "classify_nodule": "lesion.appearance",
    "compute_site_map": "sites.site_map",
    "detect_nodules": "detection.detector",
    "evaluate": "cases.evaluation",
    "identify_site": "sites.site_map",
    "load_cases": "cases.loading",
    "match_lesion": "tracking.search",
    "measure_mask": "lesion.outline.measurement",
    "method": "table",
    "segment_lesion": "lesion.outline.segment",
    "track_lesion": "tracking.search",
}

if not TYPE_CHECKING:

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
