"""Whether the disks have room, asked before anything is downloaded or converted."""

import shutil
from pathlib import Path
from typing import NamedTuple

from strata.errors import ModelError


class DiskSpace(NamedTuple):
    """The bytes that something needs in a folder. `remedy` tells the user how to choose another folder."""

    what: str
    size: int
    folder: Path
    remedy: str


def require_disk_space(*needs: DiskSpace) -> None:
    """Raise unless the disks have room for all of `needs`. Those on the same disk add up."""
    disks: dict[int, list[DiskSpace]] = {}
    for need in needs:
        disks.setdefault(_nearest_existing(need.folder).stat().st_dev, []).append(need)
    for sharing in disks.values():
        if (free := shutil.disk_usage(_nearest_existing(sharing[0].folder)).free) < sum(need.size for need in sharing):
            parts = " and ".join(f"{need.size / 1e6:,.1f} MB for {need.what} in {need.folder}" for need in sharing)
            remedies = ", or ".join(dict.fromkeys(need.remedy for need in sharing))
            raise ModelError(
                f"There is not enough disk space: {free / 1e6:,.1f} MB is free, and it takes {parts}. "
                f"Make room, or {remedies}."
            )


def _nearest_existing(folder: Path) -> Path:
    return next(filter(Path.exists, (folder.absolute(), *folder.absolute().parents)))
