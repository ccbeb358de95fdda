"""The folder that a recording goes into."""

import os
import tempfile
from pathlib import Path

from tracelens.model.errors import TracelensError


def prepare_folder(path: str | os.PathLike[str], overwrite: bool, how_to_overwrite: str) -> Path:
    """Fail before training starts, and on every rank alike."""
    folder = Path(path).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TracelensError(f"{folder}: cannot write traces here: {error.strerror or error}") from error
    if not overwrite and any(folder.glob("rank*.json.gz")):
        raise TracelensError(f"{folder}: already holds traces; choose another folder, or pass {how_to_overwrite}")
    return folder
