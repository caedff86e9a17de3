"""Someone who keeps moving, backing up and restoring one job's volumes."""

import time

from campaign.judge import Restore
from opentwine.schemas.errors import Conflict


class VolumeWork:
    """One piece of work at a time, so that each backup has every write that came before it."""

    def __init__(self, api, diary, job, count, hosts, random):
        self._api, self._diary, self._job, self._count = api, diary, job, count
        self._hosts, self._random = hosts, random
        self._open = None
        # Those that were asked for, unless they are known to have failed.
        self.restores = []

    def begin_next(self):
        if self.unfinished():
            return
        volumes, index = self._api.volumes, self._random.randrange(self._count)
        kind = self._random.choice(["move", "move", "move", "back up", "restore"])
        if kind == "move":
            self._open = volumes.move(self._job, index, self._random.choice(self._destinations()))
        elif kind == "restore" and (newest := next(volumes.backups(self._job, index), None)):
            # It is noted first, since the answer may be lost.
            self.restores.append(Restore(time.time(), index, newest.created_at.timestamp()))
            try:
                self._open = volumes.restore(self._job, index, newest.id)
            except Conflict:
                self.restores.pop()
        else:
            (self._open,) = volumes.back_up(self._job, index)

    def _destinations(self):
        """Hosts that run a service are likely to take the task, and others may be lent."""
        tasks = self._diary.living()
        likely = {task.host for task in tasks if task.job not in ("batch", "peak")}
        likely -= {task.host for task in tasks if task.job == self._job}
        return sorted(likely) or self._hosts

    def unfinished(self):
        if self._open:
            work = self._api.volumes.work(self._job, self._open.id)
            if work.succeeded is None:
                why = work.error or work.waiting
                return [f"the {work.kind} of {self._job} {work.index} is {work.phase}: {why}"]
            if (work.kind, work.phase) == ("restore", "failed"):
                self.restores.pop()
            self._open = None
        return []
