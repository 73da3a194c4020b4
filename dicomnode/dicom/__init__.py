"""DICOM encoding: headers, element values, pixel decoding, file discovery and C-FIND matching."""
