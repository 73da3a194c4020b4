"""Tracks: one lesion across the studies of its patient."""
