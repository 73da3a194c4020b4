"""Naming the anatomical site of a lesion from the CT around it."""
