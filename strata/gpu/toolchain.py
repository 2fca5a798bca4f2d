"""What Triton needs beside a GPU. This module does not import it, since that would settle whether it interprets."""

import os
import shutil
import sysconfig
from pathlib import Path


def can_build_launchers() -> bool:
    """Triton builds a small C extension to call the driver."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()
