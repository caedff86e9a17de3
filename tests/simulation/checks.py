"""The invariants of the gate and the allocator, judged by what really runs on the hosts."""

from collections import Counter

from opentwine.planning.gate.needs import deadline_on
from opentwine.planning.gate.reloads import CLIENT_TIMEOUT
from opentwine.schemas.messages.agent_api import SPEC_KEY
from opentwine.schemas.units import share_of


def check_round(region, job, given, before):
    """Judges what a round let through by what really ran on the hosts."""
    state, name = job.state, job.state.job.name
    assert state.job.waiting or not state.pending(), "something waits and does not say why"
    answer = given.results.answer.response if given.results.answer else None
    consented = {*answer.ack, *(answer.actions or ())} if answer else set()
    serving = _serving(region, name, before)
    for op in state.approved:
        if state.spec.controller and op.gated and not op.forced:
            assert state.operation_id(op) in consented, "approved without its controller"
        if op.forced:
            early = state.revisions[op.revision].spec.longest_stop * (op.cause == "recall")
            assert op.deadline and region.now >= op.deadline - early, "forced before a deadline"
        region.seen[f"stop {'forced' if op.forced else 'approved'} for {op.cause}"] += (
            op.kind != "start"
        )
        region.seen[f"reload for {op.cause}"] += op.kind == "reload"
        region.seen["surge under a budget of 0"] += bool(
            op.surge_index is not None and not state.max_unavailable
        )
        if op.kind != "reload" and op.index in serving and not (op.forced or op.leave):
            region.unlisted.setdefault((name, op.index), region.now)
    for task in state.tasks.values():
        host = state.host_of(task)
        if host and (host.silent or deadline_on(state, host)):
            region.unlisted.pop((name, task.index), None)
    if state.spec.type != "batch":
        _check_budget(region, state, before, serving)


def _serving(region, name, before):
    """The tasks that were up before the round. One that waits for its stop is not among them."""
    return {
        slot[1]
        for machine in region.machines.values()
        for slot, process in machine.running()
        if slot[0] == name
        and process.healthy
        and machine.reachable
        and process.generation == getattr(before.get(slot[1]), "generation", None)
        and before[slot[1]].serving
    }


def _check_budget(region, state, before, serving):
    regular = {task.index for task in state.regular() if task.has_run}
    struck = {
        index
        for index in serving & regular
        if not state.tasks[index].serving
        or state.tasks[index].generation != before[index].generation
        or state.tasks[index].reloaded != before[index].reloaded
    }
    assert struck <= {op.index for op in state.approved}, "stopped outside the gate"
    # A deadline overrules the budget, and a system task goes down with a host that is empty.
    charged = [
        op
        for op in state.approved
        if op.index in struck
        and not op.forced
        and not _changes_nothing(region, state, op)
        and not (state.spec.type == "system" and _is_emptied(region, op))
    ]
    if charged:
        limit = share_of(state.spec.update.max_unavailable, state.job.count)
        region.seen["healthy task stopped"] += 1
        region.seen["healthy system task stopped"] += state.spec.type == "system"
        if all(op.kind == "reload" for op in charged):
            limit = max(limit, 1)
        down = (regular - serving) | {op.index for op in charged}
        assert len(down) <= limit, f"the budget of {limit} is broken: {sorted(down)} are down"


def _changes_nothing(region, state, op):
    """A task that has refused new files may be told to reload those that it still uses."""
    version = str(state.revisions[op.revision].task_version)
    return op.kind == "reload" and any(
        slot == (state.job.name, op.index) and process.loaded.version.get(SPEC_KEY) == version
        for slot, process in region.machines[op.from_host].running()
    )


def _is_emptied(region, op):
    others = [job for job, _ in region.unexcused_on(op.from_host)]
    return op.cause == "maintenance" and all(
        region.jobs[job].state.spec.type == "system" for job in others
    )


def check_stop(region, job, index, process):
    """A planned stop reaches a task only once no client lists it, or after a timeout."""
    name = job.state.job.name
    since = region.unlisted.pop((name, index), None)
    if since is None or region.now - since >= CLIENT_TIMEOUT:
        return
    for client, other in region.jobs.items():
        for peer in region.endpoints(client) if name in other.state.job.watches else ():
            generation = other.state.tasks[peer.index].generation
            for each in region.machines[peer.host].slots[client, peer.index]:
                if (
                    each.generation == generation
                    and each.healthy
                    and not region.hosts[peer.host].silent
                ):
                    region.seen["stop behind a client"] += 1
                    assert index not in each.loaded.listed[name], (
                        f"{client} still lists {name}.{index}"
                    )


def check_files(region):
    """Once all is quiet, every task uses the newest files, secrets and lists."""
    for machine in region.machines.values():
        for (name, _), process in machine.running():
            state = region.jobs[name].state
            if state.target.reloads:
                assert process.loaded.texts == [file.text for file in state.spec.files.values()]
                assert process.loaded.secrets == state.target.secret_versions
                for job, listed in process.loaded.listed.items():
                    assert listed == [index for index, _ in region.healthy(job)], "a stale list"


def check_hosts(region, may_lose_data, cpu_limits):
    holders = Counter()
    for name, machine in region.machines.items():
        running = list(machine.running())
        placements = [placement for _, placement in region.placements_on(name)]
        assert sum(each.cpu for each in placements) <= cpu_limits[name], f"{name} is over-committed"
        assert sum(p.spec.resources.cpu_milli for _, p in running) <= cpu_limits[name]
        ports = [port for _, process in running for port in process.ports.values()]
        assert len(ports) == len(set(ports)), f"a port is used twice on {name}"
        pools = {region.pool_of(p) for p in placements if p.tenant}
        pools |= {region.pool_of(p.spec) for _, p in running if p.spec.type != "system"}
        assert len(pools) <= 1, f"{name} has two owners"
        for slot, process in running:
            if process.spec.waits_for_fence or (machine.reachable and process.state == "running"):
                holders[slot] += 1
        _check_cleared(region, name, running)
    assert max(holders.values(), default=0) <= 1, f"two holders of one slot: {holders}"
    for pool, spec in region.entitlements.items():
        used = sum(pool in (host.owner, host.lent_to) for host in region.ownership.values())
        assert spec.quota.hosts is None or used <= spec.quota.hosts, f"{pool} passed its quota"
    for name, index, host in region.deleted_volumes:
        assert {name, (name, index)} & may_lose_data, f"{name}.{index} lost data on {host}"


def _check_cleared(region, host, running):
    for job, placement in region.placements_on(host):
        op = job.state.operations.get(placement.index)
        stays = not placement.tenant or (op and op.state == "left")
        if placement.cleared_for and not stays:
            assert (job.state.job.name, placement.index) not in dict(running), "cleared too soon"
