"""Network addresses."""

import ipaddress


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def authority(address: str, port: int) -> str:
    """The address and the port as a URL has them."""
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
