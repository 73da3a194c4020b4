"""Lesions from NIfTI files: a manifest, or a directory of images and masks."""
