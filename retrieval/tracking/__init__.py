"""Finding a lesion again in another scan of its patient, and judging its change."""
