"""`builtin: shards`: large batches in which no shard loses too many of its replicas."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping

from pydantic import TypeAdapter

from ...schemas.taskcontrol import Operation, Request, Response
from ...schemas.units import Text, share_of
from ..access import TaskAccess
from ..controller import Controller, approve, name_tasks

ShardMap = Mapping[int, Collection[str]]

FETCH_TIMEOUT = 5.0
TASKS_ASKED = 3
# Ranking again after every pick gives larger batches. With more candidates than this, several are
# picked at once, so that the time stays nearly linear.
_RANKED_SINGLY = 256


def plan_batch(
    request: Request,
    shards: ShardMap,
    max_down: int | str | None = None,
    max_down_per_shard: int = 1,
) -> Response:
    """Returns a batch to which no further task could safely be added. A pure function."""
    if request.count == 0:
        return approve(request.pending)
    down = set(request.unhealthy)
    # A replica on a task that no longer exists counts as down too.
    absent = down | (shards.keys() - {task.index for task in request.tasks})
    lost = Counter(shard for index in absent for shard in set(shards.get(index, ())))
    free = _free(request)
    offered = {op.task: op for op in reversed(request.pending) if not _is_free(op, down)}
    held = {index: frozenset(shards.get(index, ())) for index in offered}

    # A scale-in does not count against the budget.
    room = request.budget or int(not down and any(op.cause == "scale" for op in offered.values()))
    if max_down is not None:
        room = min(room, share_of(max_down, request.count) - len(down))

    full = {shard for shard, replicas in lost.items() if replicas >= max_down_per_shard}
    batch: list[int] = []
    candidates = [index for index in offered if full.isdisjoint(held[index])]
    while candidates and len(batch) < room:
        # Pick the earliest deadlines first, then the tasks that share shards with the fewest
        # others.
        wanted = Counter(shard for index in candidates for shard in held[index])
        ranked = sorted(
            (_due(offered[index]), sum(wanted[shard] - 1 for shard in held[index]), index)
            for index in candidates
        )
        picks = len(ranked) // _RANKED_SINGLY + 1
        for *_, index in ranked[:picks]:
            if len(batch) < room and full.isdisjoint(held[index]):
                batch.append(index)
                lost.update(held[index])
                full.update(shard for shard in held[index] if lost[shard] >= max_down_per_shard)
        candidates = [index for *_, index in ranked[picks:] if full.isdisjoint(held[index])]

    reason = None
    if candidates:
        reason = f"as many tasks are down as may be: {len(down) + len(batch)}"
    elif waiting := offered.keys() - set(batch):
        index = min(waiting)
        shard = min(held[index] & full)
        holders = [other for other in absent.union(batch) if shard in shards.get(other, ())]
        reason = f"task {index} shares shard {shard[:80]} with {name_tasks(holders)}, down now"
    return approve([*free, *(offered[index] for index in batch)], reason)


def _is_free(operation: Operation, down: Collection[int]) -> bool:
    return operation.kind == "start" or operation.task in down


def _free(request: Request) -> list[Operation]:
    down = set(request.unhealthy)
    return [operation for operation in request.pending if _is_free(operation, down)]


def _due(operation: Operation) -> float:
    return operation.deadline.timestamp() if operation.deadline else float("inf")


class Shards(Controller):
    """Plans from a fixed map. Override `shard_map` to read it from somewhere else."""

    def __init__(
        self,
        shards: ShardMap | None = None,
        max_down: int | str | None = None,
        max_down_per_shard: int = 1,
    ) -> None:
        self.shards = shards
        self.max_down = max_down
        self.max_down_per_shard = max_down_per_shard

    async def shard_map(self, request: Request) -> ShardMap:
        """The shards of each task. Raises LookupError when that cannot be known."""
        if self.shards is None:
            raise LookupError("there is no shard map")
        return self.shards

    async def decide(self, request: Request) -> Response:
        free = _free(request)
        if request.count == 0 or len(free) == len(request.pending):
            return approve(request.pending)
        try:
            shards = await self.shard_map(request)
        except LookupError as error:
            return approve(free, str(error))
        return await asyncio.to_thread(
            plan_batch, request, shards, self.max_down, self.max_down_per_shard
        )


class ServedShards(Shards):
    """Reads the map, again for every decision, from a URL that the tasks serve."""

    def __init__(
        self,
        agents: TaskAccess,
        port: str,
        path: str,
        max_down: int | str | None = None,
        max_down_per_shard: int = 1,
    ) -> None:
        super().__init__(None, max_down, max_down_per_shard)
        self.agents, self.port, self.path = agents, port, path

    async def shard_map(self, request: Request) -> ShardMap:
        down = set(request.unhealthy)
        healthy = [task.index for task in request.tasks if task.index not in down]
        problem = "no task is healthy"
        for attempt in range(min(TASKS_ASKED, len(healthy))):
            # Start with a different task each time, so that a few bad ones cannot block forever.
            index = healthy[(request.sequence + attempt) % len(healthy)]
            try:
                async with asyncio.timeout(FETCH_TIMEOUT + 1):
                    status, body = await self.agents.http(
                        index, self.port, self.path, "GET", "", FETCH_TIMEOUT
                    )
            except Exception as error:
                problem = f"task {index} did not answer: {str(error)[:200] or 'no reply in time'}"
                continue
            problem = f"task {index} answered with status {status}"
            if status == 200:
                try:
                    # An empty map would approve anything. The task has probably not loaded it yet.
                    if shards := TypeAdapter(dict[int, list[Text]]).validate_json(body):
                        return shards
                    problem = f"task {index} sent an empty map"
                except ValueError:
                    problem = f'task {index} did not send JSON like {{"0": ["a", "b"]}}'
        raise LookupError(f"cannot read the shard map at {self.path}: {problem}")
