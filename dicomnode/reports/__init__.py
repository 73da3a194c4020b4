"""Reads radiology and pathology reports and interprets their text. Nothing here stores anything."""
