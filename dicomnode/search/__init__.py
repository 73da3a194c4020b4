"""Similarity search (`engine`), catalogue queries (`browse`) and the objects that they return."""
