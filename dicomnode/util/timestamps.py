from datetime import datetime


def format_timestamp(seconds: float | None) -> str | None:
    """Format seconds since 1970 as local time in ISO 8601, with its offset."""
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
