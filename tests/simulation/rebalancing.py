"""The rebalancer's moves for random loads, handed to the gate."""

from opentwine.planning import jobs
from opentwine.planning import rebalance as planning
from opentwine.planning.loads import Measured, loads_of

_MOST_MOVES = 3


def rebalance(region):
    region.refresh()
    placer, facts = region.placer(), {}
    for name, machine in region.machines.items():
        tasks = [
            {"job": job, "index": index, "cpu_milli": region.random.uniform(0, 6000)}
            for (job, index), _ in machine.running()
        ]
        usage = {"tasks": tasks, "network_bytes_per_second": 0}
        facts[name] = Measured(name, usage, has_drain_request=bool(machine.view.drains))
    states = [job.state for job in region.jobs.values()]
    hosts = list(map(placer.fleet_host, region.hosts))
    loads = loads_of(hosts, facts, states, placer.entitlements, least_age=0, network_gbps=10)
    plan = planning.rebalance(
        loads.hosts,
        loads.jobs,
        loads.tasks,
        claimable=loads.claimable,
        settings=planning.Settings(max_moves=_MOST_MOVES),
    )
    assert len(plan.moves) <= _MOST_MOVES, "the move budget is passed"
    assert plan.after <= plan.before, "the plan makes things worse"
    for move in plan.moves:
        asked = region.command(move.job, jobs.rebalance, [move], 1)
        state = region.jobs[move.job].state
        assert asked and not state.holds_volume(state.tasks[move.index]), f"{move} may not be made"
    return plan.moves
