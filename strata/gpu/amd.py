"""What Linux tells of AMD's GPUs. Neither ROCm nor torch is needed."""

import os
import re
from contextlib import suppress
from pathlib import Path

_SYSFS, _COMPUTE_DEVICE = Path("/sys"), Path("/dev/kfd")


def is_supported(architecture: str) -> bool:
    """RDNA3 (gfx110x), RDNA3.5 (gfx115x) and RDNA4 (gfx120x), which have warps of 32 and int8 matrix cores."""
    return architecture.startswith(("gfx110", "gfx115", "gfx120"))


def has_gpu() -> bool:
    """Whether there is one that Strata supports. The older ones in many processors are not worth a warning."""
    for node in _SYSFS.glob("class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(OSError):  # a container may not read those of the GPUs that it was not given
            found = re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)$", node.read_text(), re.MULTILINE)
            if found and is_supported(f"gfx{found[1]}{int(found[2]):x}{int(found[3]):x}"):
                return True
    return False


def why_no_gpu(torch_version: str, torch_hip: str | None) -> str:
    """The cause and the remedy, if a torch that was built for HIP `torch_hip` finds no GPU. It has no full stop."""
    if torch_hip is None:
        return f"torch {torch_version} was built without ROCm, which an AMD GPU needs. Install a ROCm build of torch"
    if not _COMPUTE_DEVICE.exists():
        return (
            f"torch {torch_version} is for AMD GPUs, and there is no {_COMPUTE_DEVICE}. Load the amdgpu driver, give "
            "a container /dev/kfd and /dev/dri, install a CUDA build of torch for an NVIDIA GPU"
        )
    if not os.access(_COMPUTE_DEVICE, os.R_OK | os.W_OK):
        return f"You may not use {_COMPUTE_DEVICE}, which an AMD GPU needs. Join the group render and log in again"
    return f"torch {torch_version} finds no AMD GPU. Check rocminfo and HIP_VISIBLE_DEVICES"


def drives_display(pci_address: str) -> bool:
    with suppress(OSError):
        connectors = _SYSFS.glob(f"bus/pci/devices/{pci_address}/drm/card*/card*/enabled")
        return any(connector.read_text().strip() == "enabled" for connector in connectors)
    return False
