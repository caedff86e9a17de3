"""The address ranges of the private network, and what a host's operator chooses of it."""

from dataclasses import dataclass
from ipaddress import IPv4Network

DEFAULT_SUBNET = IPv4Network("10.213.240.0/20")

# These never leave the host. They are in the reserved block 240.0.0.0/4, so they hide no address
# that a task might want to reach.
NAMES = IPv4Network("240.0.0.0/8")
UPLINKS = IPv4Network("241.0.0.0/8")
# A task reaches a name server at the host's 127.A.B.C as 242.A.B.C.
RESOLVERS = IPv4Network("242.0.0.0/8")


@dataclass(frozen=True)
class NetworkSettings:
    # The tasks' own addresses. Every host can use the same subnet.
    subnet: IPv4Network = DEFAULT_SUBNET
    # A dev host in the machine's own network namespace. It must change no global setting there.
    shares_machine: bool = False
