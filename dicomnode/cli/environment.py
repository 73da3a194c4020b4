"""The data directory that a command works on, and the user who runs it.

This module loads for `--help`, so it imports the settings and the store only when called.
"""

import os
import pwd
from pathlib import Path
from typing import TYPE_CHECKING

from retrieval.errors import InputError
from retrieval.paths import exists, is_dir

if TYPE_CHECKING:
    from dicomnode.settings import Settings
    from dicomnode.storage.store import Store


def is_data_directory(path: Path) -> bool:
    return any(exists(path / name) for name in ("format", "objects"))


def require_directory(path: Path) -> Path:
    if not is_dir(path):
        raise InputError(f"there is no directory at {path}")
    return path


def load_node_settings(config: Path | None, *, must_exist: bool = False) -> Settings:
    """Load `config`, or raise InputError.

    The data directory must exist if `must_exist` or if `config` is None, since a command run in
    the wrong directory would otherwise create an empty node.
    """
    from dicomnode.settings import load_settings
    from dicomnode.storage.store import check_format_version

    settings = load_settings(config)
    if must_exist or not config:
        if not is_data_directory(settings.data):
            raise InputError(f"there is no data directory at {settings.data}; is --config right?")
        check_format_version(settings.data / "format")
    return settings


def open_node_store(config: Path | None, *, must_exist: bool = False) -> Store:
    from dicomnode.storage.migrations import open_store

    return open_store(load_node_settings(config, must_exist=must_exist).data)


def get_local_actor() -> str:
    """Return the current Unix user, as the audit log names it."""
    try:
        return f"local:{pwd.getpwuid(os.getuid()).pw_name}"
    except KeyError:  # a container may run as a user that has no name
        return f"local:{os.getuid()}"


def audit_action(store: Store, action: str, **details: object) -> None:
    store.audit.record(get_local_actor(), action, **details)
