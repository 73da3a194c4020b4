"""Errors, logging and other utilities that know nothing of DICOM."""
