"""The data directory: received files, and the LMDB catalogue. No other package writes a table."""
