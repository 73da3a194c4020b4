"""Reports how the node would interpret files, without storing them. See `inspect_paths`."""
