"""Detecting lung nodules and masses in a CT. This module imports no numerical library."""

DETECTOR_VERSION = "2-a7c69427bb13"
"""The revision of the code, then a hash of the weights.

Increment the revision whenever a change of code changes detections. A test checks the hash.
"""

DEFAULT_MIN_SCORE = 0.5
"""The score above which a chest CT has about one false positive."""

MAX_SLICE_MM = 5.0
"""The thickest slices that the detector is trained and scored on."""
