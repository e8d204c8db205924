"""Names a full disk, which errors often do not."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile


def explain(error: OSError) -> str:
    """The text of an error in making a temporary file or folder."""
    # `gettempdir` fails on a full disk, with an error that does not say why.
    folder = str(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")
    if error.errno not in (errno.ENOSPC, errno.EDQUOT) and _has_room(folder):
        return str(error)
    full = os.path.dirname(error.filename or "") or folder
    return f"the disk that holds {full} is full ({error}); free some space, or set TMPDIR"


def _has_room(folder: str) -> bool:
    try:
        return shutil.disk_usage(folder).free > 0
    except OSError:
        return True
