"""The nftables rules of the router and of the host. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network

from .settings import NAMES, UPLINKS

# The name of the router's end of the link to the host.
UPLINK = "uplink"
# The host's end is named with this and the agent's tag.
INTERFACE_PREFIX = "tw-"

# An IPv4 address and a port.
Socket = tuple[str, int]
# For each destination, the sockets among which new connections are shared.
Routes = Mapping[Socket, Sequence[Socket]]

# A port carries both protocols.
_TCP_OR_UDP = "meta l4proto { tcp, udp }"


@dataclass
class Team:
    """One entitlement's private tasks on this host."""

    addresses: list[str] = field(default_factory=list)
    host_ports: list[int] = field(default_factory=list)
    # From the names' virtual addresses.
    routes: Routes = field(default_factory=dict)
    # Other entitlements' tasks on this host may not connect to these tasks.
    closed: bool = False
    # If closed: the cgroup and its depth of those tasks that use the host's network.
    other_cgroups: list[tuple[str, int]] = field(default_factory=list)


def _set(elements: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, elements)) + " }"


def _chain(name: str, hook: str, rules: Iterable[str]) -> str:
    """`hook` is the chain's type, hook and priority."""
    kind, at, priority = hook.split(maxsplit=2)
    lines = [f"type {kind} hook {at} priority {priority};", *rules]
    return f"  chain {name} {{\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def removal(table: str) -> str:
    """Adds the table first, because deleting one that is missing is an error."""
    return f"add table ip {table}\ndelete table ip {table}\n"


def _table(name: str, *chains: str) -> str:
    """nft applies a whole file in one transaction, so no packet meets half of the rules."""
    return f"{removal(name)}table ip {name} {{\n{''.join(chains)}}}\n"


def _translate(condition: str, routes: Routes) -> list[str]:
    """One rule for all destinations that have the same number of targets, to keep lookups few."""
    by_count: defaultdict[int, list[str]] = defaultdict(list)
    for (address, port), targets in routes.items():
        for choice, (to_address, to_port) in enumerate(targets):
            by_count[len(targets)].append(
                f"{address} . {port} . {choice} : {to_address} . {to_port}"
            )
    return [
        f"{condition} {_TCP_OR_UDP} dnat ip to ip daddr . th dport . numgen random mod {count} "
        f"map {_set(elements)}"
        for count, elements in sorted(by_count.items())
    ]


def _refuse(condition: str) -> list[str]:
    return [f"{condition} meta l4proto tcp reject with tcp reset", f"{condition} reject"]


def router_rules(teams: Sequence[Team], common: Routes, subnet: IPv4Network) -> str:
    """`common` are the routes for every source: the published ports and the name servers."""
    translations = _translate("", common)
    forward = [
        # This ends the connections to a task that is gone.
        *_refuse(f"ip daddr {subnet} oifname {UPLINK}"),
        "ct state established,related accept",
        "ct state invalid drop",
        # The name has no task with that port.
        *_refuse(f"ip daddr {NAMES}"),
        # A task is reached only at the ports that its job declares.
        *_refuse(f"ip daddr {subnet} ct status & dnat == 0"),
    ]
    masquerade = [f"oifname {UPLINK} masquerade", f"ip saddr {UPLINKS} masquerade"]
    for team in teams:
        own = _set(team.addresses)
        translations += _translate(f"ip saddr {own}", team.routes)
        if team.closed:
            forward += _refuse(f"iifname != {UPLINK} ip daddr {own} ip saddr != {own}")
        # A task that reaches itself must send its replies through the router too.
        masquerade.append(
            f"ip saddr . ip daddr {_set(f'{each} . {each}' for each in team.addresses)} masquerade"
        )
    return _table(
        "opentwine",
        _chain("translate", "nat prerouting -100", translations),
        _chain("guard", "filter forward 0", forward),
        _chain("sources", "nat postrouting 100", masquerade),
    )


def host_rules(
    interface: str, router: str, address: str, teams: Sequence[Team], *, shares_machine: bool
) -> str:
    """Hands the tasks' host ports to the router, and lets the router reach what the host does."""
    publish, refusals = [], []
    if ports := sorted({port for team in teams for port in team.host_ports}):
        to_router = f"{_TCP_OR_UDP} th dport {_set(ports)} dnat to {router}"
        publish.append(f"ip daddr {address} {to_router}")
        if not shares_machine:
            publish.append(f"ip daddr != 127.0.0.0/8 fib daddr type local {to_router}")
    for team in (team for team in teams if team.host_ports):
        to_team = f"ip daddr {router} ct state new {_TCP_OR_UDP} th dport {_set(team.host_ports)}"
        for cgroup, level in team.other_cgroups:
            refusals += _refuse(f'{to_team} socket cgroupv2 level {level} "{cgroup}"')
    chains = [
        # The router itself connects its tasks to each other, because it knows whose they are.
        _chain("arriving", "nat prerouting -100", [f'iifname "{interface}" return', *publish]),
        _chain("local", "nat output -100", publish),
        _chain("guard", "filter output 0", refusals),
        _chain(
            "sources",
            "nat postrouting 100",
            [
                f"ip saddr {router} masquerade",
                f'oifname "{interface}" ip saddr 127.0.0.0/8 masquerade',
            ],
        ),
        # A service on the loopback interface, such as a name server, may answer only its own host.
        _chain(
            "loopback",
            "nat input 100",
            [f'iifname "{interface}" ip daddr 127.0.0.0/8 snat to 127.0.0.1'],
        ),
    ]
    if shares_machine:
        # The machine's own interfaces may not forward, and that setting is not ours to change. So
        # a reply from outside is not forwarded: a copy of it is sent to the router.
        replies = f'iifname != "{INTERFACE_PREFIX}*" ip daddr {router} ct direction reply'
        chains.append(
            _chain("replies", "filter prerouting -90", [f"{replies} dup to {router} drop"])
        )
    return _table(host_table(interface), *chains)


def host_table(interface: str) -> str:
    return f"opentwine-{interface.removeprefix(INTERFACE_PREFIX)}"
