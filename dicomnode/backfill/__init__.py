"""Fetches earlier cases: of a whole archive, of patients on a worklist, or of an outage."""
