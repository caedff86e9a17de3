"""Which hosts a dev stack has."""

from collections import Counter
from collections.abc import Sequence

from ...schemas.errors import BadInput
from ...schemas.inventory import HostFacts
from ...schemas.units import GIB, TIB

DEFAULT_HOSTS = 6
# Each needs an address in one /24.
MAX_HOSTS = 250
# An agent is a whole process, and a fleet file may list thousands of machines.
MAX_FLEET_AGENTS = 16
_DATACENTERS = 3
_SMALL = {"cpu_milli": 18_000, "memory": 64 * GIB, "disk": TIB}


def dev_host(number: int, *, simulated: bool = False) -> HostFacts:
    name = f"sim-{number}" if simulated else f"host-{number}"
    row, column = divmod(number - 1, _DATACENTERS)
    datacenter = f"dc-{column + 1}"
    return HostFacts.model_validate(
        {
            "name": name,
            "kind": "simulated" if simulated else "real",
            "address": f"127.1.{number // 250}.{number % 250 + 1}" if simulated else None,
            "datacenter": datacenter,
            "power_domain": f"{datacenter}-pd-1",
            "rack": f"{datacenter}-{'sim-' if simulated else ''}rack-{row + 1}",
            "type": "small",
            "idle_watts": 60,
            "peak_watts": 200,
            **_SMALL,
        }
    )


def plan_hosts(
    hosts: int, simulated: int, fleet: Sequence[HostFacts]
) -> tuple[list[HostFacts], int]:
    """Returns all hosts, and how many of the fleet file's real hosts are simulated instead."""
    planned = [dev_host(number) for number in range(1, hosts + 1)]
    planned += [dev_host(number, simulated=True) for number in range(1, simulated + 1)]
    places = min(MAX_FLEET_AGENTS, MAX_HOSTS - hosts)
    real = 0
    for row in fleet:
        if row.kind == "real":
            real += 1
            # Give missing sizes a default, or each agent would report this whole machine's.
            gaps = {key: size for key, size in _SMALL.items() if getattr(row, key) is None}
            row = row.model_copy(update=gaps | {"kind": "real" if real <= places else "simulated"})
        planned.append(row)
    for name, count in Counter(host.name for host in planned).items():
        if count > 1:
            raise BadInput(
                f"the fleet file has a host {name}, and --hosts or --simulated makes another"
            )
    return planned, max(0, real - places)
