"""Jobs that write to their volumes, and ways to follow the work on them through a stack."""

import json
import sys

from support.waiting import wait_until

# Appends the next number to its volume, and only then to a file outside that stands for its
# clients. It takes a lock there, so that a second copy in use at the same time would be noticed.
WRITER = """
import fcntl, os, sys, time
volume, outside, host = sys.argv[1:]
acknowledged = open(outside, "a", buffering=1)
try:
    fcntl.flock(acknowledged, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    acknowledged.write("twice\\n")
    raise
log = open(volume + "/log", "a+", buffering=1)
log.seek(0)
number = len(log.readlines())
import signal
signal.signal(signal.SIGTERM, lambda *_: globals().update(stop=True))
stop = False
while not stop:
    log.write(f"{number}\\n")
    acknowledged.write(f"{number} {host}\\n")
    number += 1
    time.sleep(0.05)
if os.path.exists(volume + "/grows-at-the-stop"):
    open(volume + "/grows-at-the-stop", "wb").write(os.urandom(20 * 2**20))
"""


class Writer:
    def __init__(self, stack, name, folder, volume=(), on=None, **fields):
        self.stack, self.name, self.outside = stack, name, folder / f"{name}.acknowledged"
        command = [sys.executable, "-S", "-c", WRITER, "${volumes.data}", str(self.outside)]
        self.spec = {
            "name": name,
            "command": [*command, "${host.name}"],
            "volumes": {"data": {"path": "/data", **dict(volume)}},
            "update": {"min_healthy": "0s"},
            "placement": {"prefer": {"rack": stack.get(f"hosts/{on}")["rack"]}} if on else {},
        } | fields
        self.apply()

    def apply(self):
        self.stack.tw("apply", "-", input=json.dumps({"kind": "job"} | self.spec))

    def volumes(self, state=None):
        found = self.stack.get("volumes", job=self.name)
        return [each for each in found if state in (None, each["state"])]

    @property
    def host(self):
        return self.volumes("in_use")[0]["host"]

    def folder(self, name="data"):
        each = self.volumes("in_use")[0]
        parent = f"{self.name}.0.{each['volume_id']}"
        return self.stack.folder / "hosts" / each["host"] / "volumes" / parent / name

    def copies(self):
        return sorted(self.stack.folder.glob(f"hosts/*/volumes/{self.name}.0.*"))

    def begin(self, what, **body):
        answer = self.stack.http.post(f"/api/v1/jobs/{self.name}/volumes/{what}", json=body)
        assert answer.is_success, answer.text
        return answer.json()["id"]

    def work(self, work_id):
        return self.stack.get(f"jobs/{self.name}/volumes/work/{work_id}")

    def assert_nothing_lost(self, host):
        """Waits until it writes on this host. Every number must have been acknowledged once."""
        before = len(self.outside.read_text().splitlines())
        lines = wait_until(
            lambda: self.outside.read_text().split("\n")[:-1],
            holds=lambda lines: len(lines) > before and lines[-1].endswith(host),
        )
        numbers = [line.split()[0] for line in lines]
        assert numbers == [str(number) for number in range(len(numbers))]
        assert (self.folder() / "log").read_text().split()[: len(numbers)] == numbers
