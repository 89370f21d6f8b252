"""Tidies the folder into which a case wrote, and changes nothing outside it."""

import os
import shutil
import stat
from pathlib import Path

from nightbench.base import files
from nightbench.base.masking import mask_file


def tidy(out: Path) -> None:
    """Output files are uploaded with the run, so they are masked like its logs."""
    if out.is_symlink() or not out.is_dir():
        return
    for folder, _, names in os.walk(out):
        for path in (Path(folder, name) for name in names):
            about = path.lstat()
            if stat.S_ISREG(about.st_mode) and os.access(path, os.R_OK):
                if about.st_nlink > 1:
                    _replace_by_copy(path)
                mask_file(path)
    if not any(out.iterdir()):
        out.rmdir()


def _replace_by_copy(path: Path) -> None:
    """A hard link shares its bytes with a file that may be the user's."""
    path.parent.chmod(path.parent.stat().st_mode | stat.S_IWUSR)
    copy = files.partial_name(path)
    try:
        shutil.copyfile(path, copy)
        copy.replace(path)
    except OSError:
        path.unlink()  # unmasked, it must not be uploaded
        raise
    finally:
        copy.unlink(missing_ok=True)
