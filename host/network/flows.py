"""Makes UDP flows follow a change of the rules.

The kernel translates only a flow's first packet and remembers the result. A UDP client that keeps
sending from one socket would otherwise keep its old target for ever.
"""

import contextlib
import re
from collections.abc import Callable

from ..containers.tools import ToolError, run_tool
from .rules import Socket

# In a line of conntrack's listing: the first packet's destination, and the replies' source.
_FLOW = re.compile(r"dst=(\S+) sport=\d+ dport=(\d+) .*?src=(\S+) dst=\S+ sport=(\d+)")


async def forget_flows(is_stale: Callable[[Socket, Socket], bool], *enter: str) -> None:
    """`is_stale` gets the destination that the client gave, and the one that it reaches."""
    conntrack = (*enter, "conntrack", "--family=ipv4", "--proto=udp")
    listing = (await run_tool(*conntrack, "--dump")).decode()
    stale = {
        (f"--orig-dst={given}", f"--dport={port}", f"--reply-src={real}", f"--reply-port-src={at}")
        for given, port, real, at in _FLOW.findall(listing)
        if is_stale((given, int(port)), (real, int(at)))
    }
    for flows in stale:
        with contextlib.suppress(ToolError):  # It fails if they have just expired.
            await run_tool(*conntrack, "--delete", *flows)
