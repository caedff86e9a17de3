"""Places a job's tasks as one batch."""

from collections import Counter
from dataclasses import replace

from .fleet import WHOLE_GPU, Fleet
from .model import Allocation, Choice, Demand, Host, Shape


def allocate(fleet: Fleet, demand: Demand) -> Allocation:
    """Chooses a host for every task that fits, and leaves the fleet unchanged."""
    shape = demand.shape
    hosts = {name: fleet.host(name) for name in fleet.rows}
    staying = Counter({name: n for name, n in demand.staying.items() if name in hosts})
    choices: list[Choice] = []
    claimable = demand.claimable

    def tally(counts: Counter[str]) -> Counter[tuple[str, ...]]:
        total: Counter[tuple[str, ...]] = Counter()
        for name, tasks in counts.items():
            if name in hosts:
                for depth in range(1, 5):
                    total[_place(hosts[name])[:depth]] += tasks
        return total

    def refusal(h: Host) -> str:
        rules = {
            f"are {h.closed}": bool(h.closed),
            "are not considered": demand.only is not None and h.name not in demand.only,
            "belong to other entitlements": h.user not in (None, demand.pool)
            or (not h.user and h.lender not in (None, demand.pool) and not demand.opportunistic),
            "lack the driver": demand.driver is not None and demand.driver not in h.drivers,
            "lack a label": not demand.require.items() <= _labels(h).items(),
            **{reason: h.name in names for reason, names in demand.refused.items()},
            "lack GPUs": _gpus(h, shape) is None,
            "lack CPU": h.cpu - h.cpu_used < shape.cpu,
            "lack memory": h.memory - h.memory_used < shape.memory,
            "lack disk": h.disk - h.disk_used < shape.disk,
            "are at max_per_host": present[_place(h)] >= (demand.max_per_host or 1 << 60),
            "are at max_per_rack": present[_place(h)[:3]] >= (demand.max_per_rack or 1 << 60),
            "are over quota": claimable == 0 and demand.pool not in (h.user, h.lender),
        }
        return next((rule for rule, broken in rules.items() if broken), "")

    def rank(h: Host) -> tuple[int, ...]:
        datacenter, domain, rack, host = (
            spread[_place(h)[: depth + 1]] * (level in demand.spread)
            for depth, level in enumerate(("datacenter", "power_domain", "rack", "host"))
        )
        return (
            h.name in demand.failing,
            datacenter,
            domain,
            host,
            -len(demand.prefer.items() & _labels(h).items()),
            bool(h.gpus_used) and not shape.gpu,
            0 if h.user else 1 if h.lender == demand.pool else 3 if h.lender else 2,
            h.profile != demand.profile,
            rack,
            staying[h.name] * bool(demand.spread),
            h.cpu - h.cpu_used,
        )

    while len(choices) < demand.count:
        spread, present = tally(staying), tally(staying + Counter(demand.leaving))
        best = min((h for h in hosts.values() if not refusal(h)), key=rank, default=None)
        if best is None:
            refusals = Counter(map(refusal, hosts.values()))
            over = min(refusals["are over quota"], demand.count - len(choices))
            return Allocation([] if demand.gang else choices, dict(refusals), over)
        if claimable is not None and demand.pool not in (best.user, best.lender):
            claimable -= 1
        gpus = _gpus(best, shape) or ()
        share = min(shape.gpu, WHOLE_GPU)
        hosts[best.name] = replace(
            best,
            user=demand.pool,
            lender=None,
            profile=demand.profile,
            cpu_used=best.cpu_used + shape.cpu,
            memory_used=best.memory_used + shape.memory,
            disk_used=best.disk_used + shape.disk,
            gpus_used=[used + share * (i in gpus) for i, used in enumerate(best.gpus_used)],
        )
        staying[best.name] += 1
        choices.append(Choice(best.name, gpus))
    return Allocation(choices)


def _place(host: Host) -> tuple[str, ...]:
    return host.datacenter, host.power_domain, host.rack, host.name


def _labels(host: Host) -> dict[str, str]:
    place = {"datacenter": host.datacenter, "power_domain": host.power_domain, "rack": host.rack}
    return {**host.labels, **place}


def _gpus(host: Host, shape: Shape) -> tuple[int, ...] | None:
    if not shape.gpu:
        return ()
    if shape.gpu_models and host.gpu_model not in shape.gpu_models:
        return None
    share, number = min(shape.gpu, WHOLE_GPU), -(-shape.gpu // WHOLE_GPU)
    fitting = sorted(
        (-used, i) for i, used in enumerate(host.gpus_used) if used + share <= WHOLE_GPU
    )
    return tuple(i for _, i in fitting[:number]) if len(fitting) >= number else None
