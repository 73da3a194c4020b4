"""Administration of a data directory: status, check, repair, backup, erasure and eviction."""
