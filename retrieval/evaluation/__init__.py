"""Ranking quality: ground truth, measures, and scoring on held-out patients."""
