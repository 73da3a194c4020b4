"""Renders answers as Key Object Selections, hit cards and text, without access to storage."""
