"""What a container needs to use the NVIDIA GPUs assigned to it, and no others."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import SetupError

# NVIDIA's images look for the driver's files here.
DRIVER_FOLDER = "/usr/local/nvidia"
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
_DRIVER_FILES = {
    "bin": ("nvidia-smi",),
    "lib64": ("libcuda.so*", "libnvidia-*.so*", "libnvcuvid.so*"),
}
_DRIVER_FOLDERS = {"bin": ("usr/bin",), "lib64": ("usr/lib64", "usr/lib/*-linux-gnu")}


@dataclass(frozen=True)
class GpuAccess:
    env: dict[str, str] = field(default_factory=dict)
    devices: list[dict[str, Any]] = field(default_factory=list)
    # Maps a path in the container to a file on the host.
    files: dict[str, Path] = field(default_factory=dict)


def gpu_access(positions: list[int], *, required: bool, root: Path = Path("/")) -> GpuAccess:
    """GPU positions follow the order of the PCI bus, as in nvidia-smi."""
    if not positions:
        return GpuAccess()
    cards = sorted(root.glob("proc/driver/nvidia/gpus/*/information"))
    found = (re.search(r"Device Minor:\s*([0-9]+)", card.read_text()) for card in cards)
    nodes = [root / f"dev/nvidia{match[1]}" for match in found if match]
    listed = ",".join(map(str, positions))
    if max(positions) >= len(nodes) or not all(nodes[at].exists() for at in positions):
        if required:
            raise SetupError(f"this host has no device for GPU {listed}: is its driver loaded?")
        return GpuAccess({"NVIDIA_VISIBLE_DEVICES": listed, "CUDA_VISIBLE_DEVICES": listed})

    wanted = [*(nodes[at] for at in positions), *(root / "dev" / name for name in _SHARED_NODES)]
    devices = [_device(node) for node in wanted if node.is_char_device()]
    for device in devices:
        _link_by_number(device, root)
    # CUDA numbers the cards that it can open, from 0.
    inside = ",".join(map(str, range(len(positions))))
    files = {
        f"{DRIVER_FOLDER}/{kind}/{file.name}": file.resolve()
        for kind, patterns in _DRIVER_FILES.items()
        for folder in _DRIVER_FOLDERS[kind]
        for pattern in patterns
        for file in root.glob(f"{folder}/{pattern}")
        if file.is_file()
    }
    return GpuAccess(
        {"NVIDIA_VISIBLE_DEVICES": listed, "CUDA_VISIBLE_DEVICES": inside},
        devices,
        files,
    )


def _link_by_number(device: dict[str, Any], root: Path) -> None:
    """Makes the link in /dev/char that udev makes for other devices, but not for NVIDIA's.

    Without it runc 1.1.3 to 1.1.6 do not tell systemd of the device, and the next
    `systemctl daemon-reload` takes the device away from the container.
    """
    link = root / f"dev/char/{device['major']}:{device['minor']}"
    link.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(f"../{Path(device['path']).name}")


def _device(node: Path) -> dict[str, Any]:
    number = node.stat().st_rdev
    return {
        "path": f"/dev/{node.name}",
        "type": "c",
        "major": os.major(number),
        "minor": os.minor(number),
        "fileMode": 0o666,
    }
