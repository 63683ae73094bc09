"""Writing files."""

from __future__ import annotations

import errno
import os
import shutil
import uuid
from collections.abc import Mapping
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


def write_folder(path: str | os.PathLike[str], files: Mapping[str, bytes]) -> None:
    """Adds or replaces all of `files`, or none. The folder's other files stay."""
    folder, placed = Path(path), list[str]()
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if taken := [name for name in files if (folder / name).is_dir()]:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(folder / taken[0]))
    staging = folder / f".{uuid.uuid4().hex}.partial"
    try:
        staging.mkdir()
        for name, content in files.items():
            (staging / name).write_bytes(content)
        for name in files:
            if os.path.lexists(folder / name):
                (folder / name).replace(staging / f"{name}.old")
            placed.append(name)
            (staging / name).replace(folder / name)
    except BaseException as error:
        for name in files:
            if os.path.lexists(staging / f"{name}.old"):
                (staging / f"{name}.old").replace(folder / name)
            elif name in placed:
                (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder if is_new else staging, ignore_errors=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    shutil.rmtree(staging)
