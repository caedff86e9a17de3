"""The capabilities of a container's processes."""

from ...schemas.task import Capabilities, TaskSpec

# What an entrypoint needs to set up its files and then switch to another user. NET_RAW is left out,
# because it would let a task read its host's traffic or forge addresses.
_OF_ROOT = {
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL"),
    *("SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE"),
}


def capability_sets(spec: TaskSpec, uid: int) -> dict[str, list[str]]:
    """The `process.capabilities` of the runtime's configuration."""
    sets = ["bounding", "permitted", "effective"]
    if uid == 0:
        default = _OF_ROOT
    else:
        low_port = spec.network == "host" and any(port < 1024 for port in spec.fixed_ports)
        default = {"NET_BIND_SERVICE"} if low_port else set()
        # Without these, a user other than root loses its capabilities when the command starts.
        sets += ["inheritable", "ambient"]
    changes = spec.capabilities or Capabilities()
    kept = set() if "ALL" in changes.drop else default.difference(changes.drop)
    names = sorted(kept.union(changes.add))
    return {each: [f"CAP_{name}" for name in names] for each in sets}
