"""`dicomnode demo`: a node on synthetic scans, which needs no data and no network."""
