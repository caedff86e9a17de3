"""Detects the host's address, CPUs, memory, disk and GPUs, unless its operator has set them."""

import ipaddress
import os
import re
import shutil
import socket
from pathlib import Path

import psutil

from ..schemas.inventory import HostFacts
from .files import nearest_existing

_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


def _default_interface() -> str | None:
    routes = [row.split() for row in Path("/proc/net/route").read_text().splitlines()[1:]]
    # Check the mask too: a VPN's route to 0.0.0.0/1 has the same destination.
    return next((route[0] for route in routes if route[1] == route[7] == "00000000"), None)


def own_address() -> str:
    """Prefers IPv4 to IPv6, and then the interface of the default route."""
    default = _default_interface()
    found = [
        (address.version, interface != default, str(address))
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        for address in [ipaddress.ip_address(entry.address)]
        if not address.is_loopback and not address.is_link_local
    ]
    return min(found, key=lambda entry: entry[:2])[2] if found else "127.0.0.1"


def gpu_models(cards: Path = _NVIDIA_GPUS) -> list[str]:
    """Returns short model names, such as `A100` for `NVIDIA A100-SXM4-80GB`."""
    models = []
    for card in sorted(cards.glob("*/information")):
        line = re.search(r"^Model:\s*(.*)", card.read_text(), re.MULTILINE)
        name = line[1].strip() if line else "unknown"
        short = re.search(r"\b[A-Z]{1,2}[0-9]{1,4}[A-Z]?\b", name)
        models.append(short[0] if short else name)
    return models


def with_detected(given: HostFacts, folder: Path) -> HostFacts:
    models = gpu_models()
    detected = {
        "address": given.address or own_address(),
        "cpu_milli": 1000 * len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "disk": shutil.disk_usage(nearest_existing(folder)).total,
        "gpus": len(models),
        "gpu_model": models[0] if models else None,
    }
    return HostFacts.model_validate(detected | given.model_dump(exclude_none=True))
