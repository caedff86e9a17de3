"""The rebalancer's moves for random loads, handed to the gate."""

from dataclasses import replace

from opentwine.planning import rebalance as planning
from opentwine.planning.allocator import Shape

_MOST_MOVES, _MOVE_LIFE = 3, 20


def rebalance(region):
    region.refresh()
    books, tasks, hosts = region.books(), {}, []
    for name, view in region.hosts.items():
        placements = region.placements_on(name)
        runs = [(job.state, p) for job, p in placements if job.state.tasks[p.index].host == name]
        for state, placement in runs:
            tasks[state.job.name, placement.index] = _load_of(region, state, placement)
        pinned = len(runs) < len(placements) or any(p.volume_id for _, p in placements)
        host = replace(books.fleet_host(name), closed="held" if view.holds else view.closed)
        hosts.append(planning.HostLoad(host, pinned=pinned))
    plan = planning.rebalance(
        hosts,
        [_rules(region, name, job.state.spec) for name, job in region.jobs.items()],
        list(tasks.values()),
        claimable={name: account.claimable for name, account in books.entitlements.items()},
        settings=planning.Settings(max_moves=_MOST_MOVES),
    )
    assert len(plan.moves) <= _MOST_MOVES, "the move budget is passed"
    assert plan.after <= plan.before, "the plan makes things worse"
    for move in plan.moves:
        assert tasks[move.job, move.index].movable, f"{move.job}/{move.index} may not be moved"
        wish = {"cause": "rebalance", "to": move.destination, "expires": region.now + _MOVE_LIFE}
        region.jobs[move.job].state.tasks[move.index].request = wish
    return plan.moves


def _load_of(region, state, placement):
    task = state.tasks[placement.index]
    at_rest = state.spec.type == "service" and not state.rolling_out and state.job.goal == "run"
    settled = task.role == "regular" and not task.request and task.index not in state.operations
    return planning.TaskLoad(
        state.job.name,
        task.index,
        placement.host,
        Shape(placement.cpu, placement.memory, placement.disk),
        cpu=region.random.uniform(0, 6000),
        movable=at_rest and settled and state.is_healthy(task) and not placement.volume_id,
    )


def _rules(region, name, spec):
    return planning.JobRules(
        name,
        region.pool_of(spec),
        spec.placement.spread,
        ports=[port for port in spec.ports.values() if port != "auto"],
        system=spec.type == "system",
    )
