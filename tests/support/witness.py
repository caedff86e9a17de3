"""Jobs whose tasks write their own starts and stops to one file, for judging from outside."""

import json
from collections import Counter

from support.waiting import wait_until

_SCRIPT = """
say() { echo "$1 $INDEX $VERSION $HOST" >> "$DIARY"; }
[ "$VERSION" = bad ] && { say crash; exit 3; }
trap 'say down; exit 0' TERM
say up
sleep 86400 & wait
"""


class Witness:
    def __init__(self, stack, folder, name, **fields):
        self.stack, self.name, self.fields = stack, name, fields
        self.diary = folder / f"{name}.diary"
        self.diary.touch()
        self._file = folder / f"{name}.json"

    def spec(self, version, update=None, **fields):
        env = {"INDEX": "${task.index}", "HOST": "${host.name}", "VERSION": str(version)}
        return {
            "kind": "job",
            "name": self.name,
            "count": 3,
            "command": ["sh", "-c", _SCRIPT],
            "env": env | {"DIARY": str(self.diary)},
            **self.fields,
            "update": {"min_healthy": "0s"} | self.fields.get("update", {}) | (update or {}),
            **fields,
        }

    def file(self, version, **fields):
        self._file.write_text(json.dumps(self.spec(version, **fields)))
        return self._file

    def submit(self, version, **fields):
        answer = self.stack.http.post("/api/v1/jobs", json={"spec": self.spec(version, **fields)})
        assert answer.is_success, answer.text
        return answer.json()

    def deploy(self, version, **fields):
        revision = self.submit(version, **fields)["revision"]
        self.wait(lambda job: job["revision"] == revision and job["settled"])
        return self.wait_for_tasks(version)

    def status(self):
        return self.stack.get(f"jobs/{self.name}")

    def wait(self, holds, **options):
        return wait_until(self.status, holds=holds, ignoring=Exception, **options)

    def wait_for_tasks(self, version):
        """A task counts as running a moment before it has written its line."""
        job = self.status()
        wait_until(self.versions, holds=lambda found: found == {str(version): job["count"]})
        return job

    def lines(self):
        return [line.split() for line in self.diary.read_text().splitlines()]

    def starts(self, version):
        return [int(i) for what, i, seen, _ in self.lines() if (what, seen) == ("up", str(version))]

    def versions(self):
        running = Counter()
        for what, _, version, _ in self.lines():
            running[version] += {"up": 1, "down": -1}.get(what, 0)
        return dict(+running)

    def fewest_up(self, count):
        """The least number of tasks that were up at once, after `count` first were."""
        up, history = 0, []
        for what, *_ in self.lines():
            up += {"up": 1, "down": -1}.get(what, 0)
            history.append(up)
        return min(history[history.index(count) :])


def pids(job):
    return {task["index"]: task["pid"] for task in job["tasks"]}
