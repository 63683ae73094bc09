"""Writing files."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """If this fails, what was at `path` is still whole."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is written to, never replaced
        Path(path).write_bytes(content)
        return
    destination = Path(path).resolve()
    partial = destination.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
