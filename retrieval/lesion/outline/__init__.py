"""Segmenting the lesion at a mark, and measuring a lesion's mask."""
