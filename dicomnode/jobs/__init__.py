"""Where work runs: worker processes for pixel data, and the scheduler for deferred tasks."""
