"""One TOML file, in which every key has a default."""

from dicomnode.settings.file import Settings, load_settings

__all__ = ["Settings", "load_settings"]
