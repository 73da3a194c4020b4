"""The SOP Classes of images that can form a volume, and of annotations. Cheap to import."""

MODALITY_BY_SOP_CLASS = {
    "1.2.840.10008.5.1.4.1.1.2": "CT",  # CT Image
    "1.2.840.10008.5.1.4.1.1.2.1": "CT",  # Enhanced CT
    "1.2.840.10008.5.1.4.1.1.2.2": "CT",  # Legacy Converted Enhanced CT
    "1.2.840.10008.5.1.4.1.1.128": "PT",  # PET Image
    "1.2.840.10008.5.1.4.1.1.128.1": "PT",  # Legacy Converted Enhanced PET
    "1.2.840.10008.5.1.4.1.1.130": "PT",  # Enhanced PET
}
IMAGE_CLASSES = frozenset(MODALITY_BY_SOP_CLASS)
MULTI_FRAME_CT_CLASSES = frozenset({"1.2.840.10008.5.1.4.1.1.2.1", "1.2.840.10008.5.1.4.1.1.2.2"})

# Stored but not indexed: these hold intermediate data, such as the basis images of a spectral CT.
CT_FOR_PROCESSING_CLASSES = frozenset(
    {
        "1.2.840.10008.5.1.4.1.1.2.3",  # CT Image - For Processing
        "1.2.840.10008.5.1.4.1.1.2.4",  # Enhanced CT Image - For Processing
        "1.2.840.10008.5.1.4.1.1.2.5",  # Legacy Converted Enhanced CT Image - For Processing
    }
)


_PREFIX = "1.2.840.10008.5.1.4.1.1."
_KIND_BY_SUFFIX = {
    "11.1": "presentation",  # Grayscale Softcopy Presentation State
    "11.2": "presentation",  # Color Softcopy
    "11.3": "presentation",  # Pseudo-Color Softcopy
    "11.4": "presentation",  # Blending Softcopy
    "11.8": "presentation",  # Advanced Blending
    "11.12": "presentation",  # Variable Modality LUT Softcopy
    "66.4": "segmentation",
    "66.7": "segmentation",  # Label Map
    "88.11": "report",  # Basic Text SR
    "88.22": "report",  # Enhanced SR
    "88.33": "report",  # Comprehensive SR
    "88.34": "report",  # Comprehensive 3D SR
    "88.35": "report",  # Extensible SR
    "88.59": "selection",  # Key Object Selection
    "88.65": "report",  # Chest CAD SR
    "88.67": "dose",  # X-Ray Radiation Dose SR
    "88.68": "dose",  # Radiopharmaceutical Radiation Dose SR
    "88.69": "report",  # Colon CAD SR
    "88.73": "dose",  # Patient Radiation Dose SR
    "88.76": "dose",  # Enhanced X-Ray Radiation Dose SR
    "481.3": "structures",  # RT Structure Set
}

ANNOTATION_KIND_BY_SOP_CLASS = {_PREFIX + end: kind for end, kind in _KIND_BY_SUFFIX.items()}
# Encapsulated PDF and CDA. The annotation job reads their text, as it does an SR's.
DOCUMENT_CLASSES = frozenset({_PREFIX + "104.1", _PREFIX + "104.2"})
TEXT_REPORT_CLASSES = DOCUMENT_CLASSES | {_PREFIX + f"88.{end}" for end in (11, 22, 33, 34)}
ANNOTATION_CLASSES = frozenset(ANNOTATION_KIND_BY_SOP_CLASS)
"""Dose and text reports hold no marks, but a rule that forwards every SR sends them too."""
