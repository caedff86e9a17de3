"""How long a task is down when its volume moves, beside a plain stop, copy and start.

The volume has 2 GiB of random data, and 1% of it changes between the first copy and the stop. The
plain move stops the job, copies the folder with a local `rsync --archive`, flushes the disk and
starts the job. It has no network and no encryption to pay for. The task itself measures each pause.
"""

import argparse
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from statistics import median

from opentwine.schemas.units import GIB, MIB

from .region import Region, dev_region, say, seconds_until, show

_TASK = (
    'echo "up $(date +%s.%N)" >> "$0"; '
    """trap 'echo "down $(date +%s.%N)" >> "$0"; exit' TERM; sleep 86400 & wait"""
)
_HOSTS = ("host-1", "host-2")
_FILE, _BLOCK = 4 * MIB, 8192


def change_whole_files(files: list[Path], random: Random) -> None:
    """As in a store that writes new segments, such as a log or an LSM tree."""
    for file in random.sample(files, max(1, round(len(files) / 100))):
        file.write_bytes(os.urandom(_FILE))


def change_scattered_blocks(files: list[Path], random: Random) -> None:
    """As in a database that updates pages all over its tables."""
    for _ in range(len(files) * _FILE // _BLOCK // 100):
        with random.choice(files).open("r+b") as file:
            file.seek(random.randrange(_FILE // _BLOCK) * _BLOCK)
            file.write(os.urandom(_BLOCK))


CHANGES = {"whole_files": change_whole_files, "scattered_blocks": change_scattered_blocks}


class Trial:
    def __init__(self, region: Region, size: int) -> None:
        self.region, self.times = region, region.folder / "times"
        job = {"name": "data", "command": ["sh", "-c", _TASK, str(self.times)]}
        region.apply(job | {"volumes": {"data": {"path": "/data"}}})
        self._wait_until_settled("running")
        folder = self._folder()
        for number in range(size // _FILE):
            (folder / f"{number}.dat").write_bytes(os.urandom(_FILE))
        self._flush()

    def _wait_until_settled(self, state: str) -> None:
        def is_settled() -> bool:
            job = self.region.get("jobs/data")
            return bool(job["state"] == state and job["settled"])

        seconds_until(is_settled, every=0.05)

    def _volume(self) -> dict[str, str]:
        return next(each for each in self.region.get("volumes") if each["state"] == "in_use")

    def _folder(self) -> Path:
        volume = self._volume()
        return self._disk(volume["host"]) / f"data.0.{volume['volume_id']}" / "data"

    def _disk(self, host: str) -> Path:
        return self.region.folder / "hosts" / host / "volumes"

    def _other_host(self) -> str:
        return next(host for host in _HOSTS if host != self._volume()["host"])

    def _flush(self) -> None:
        subprocess.run(["sync", "--file-system", *map(self._disk, _HOSTS)], check=True)

    def _last_pause(self) -> float:
        self._wait_until_settled("running")
        down, up = (line.split() for line in self.times.read_text().splitlines()[-2:])
        assert (down[0], up[0]) == ("down", "up")
        return float(up[1]) - float(down[1])

    def plain(self) -> float:
        folder, copy = self._folder(), self._disk(self._other_host()) / "copy"
        self.region.post("jobs/data/stop", None)
        self._wait_until_settled("stopped")
        subprocess.run(["rsync", "--archive", f"{folder}/", copy], check=True)
        self._flush()
        self.region.post("jobs/data/start", None)
        pause = self._last_pause()
        shutil.rmtree(copy)
        return pause

    def move(self, change: str, random: Random) -> float:
        region, source = self.region, self._folder()
        to = self._other_host()
        work = region.post("jobs/data/volumes/move", {"task": 0, "to": to})["id"]

        def progress(field: str) -> object:
            found = region.get(f"jobs/data/volumes/work/{work}")
            if found["phase"] == "failed":
                raise SystemExit(f"the move failed: {found['error']}")
            return found[field]

        # Pausing the job holds the stop, so that the change is left for the last copy.
        seconds_until(lambda: progress("phase") == "copying")
        region.post("jobs/data/pause", None)
        seconds_until(lambda: progress("ready"), every=0.2)
        CHANGES[change](sorted(source.iterdir()), random)
        region.post("jobs/data/resume", None)
        seconds_until(lambda: progress("phase") == "keeping", every=0.5)
        subprocess.run(["diff", "--recursive", "--brief", source, self._folder()], check=True)
        seconds_until(lambda: not source.exists(), every=0.5)
        self._flush()
        return self._last_pause()


@contextmanager
def btrfs_at(folder: Path, size: int) -> Iterator[None]:
    image = folder.with_suffix(".img")
    subprocess.run(["truncate", f"--size={size}", image], check=True)
    subprocess.run(["mkfs.btrfs", "--quiet", image], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("scripts/bench volume_move", description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--btrfs", action="store_true", help="give each host a btrfs disk (root)")
    parser.add_argument("--json", action="store_true")
    options, random = parser.parse_args(argv), Random(0)
    pauses: dict[str, list[float]] = {name: [] for name in ("plain", *CHANGES)}
    settings = {"TW_KEEP_OLD_VOLUMES_FOR": "15s", "TW_VOLUME_COPY_RATE": "0"}
    with dev_region(settings, hosts=len(_HOSTS)) as region, ExitStack() as disks:
        size = int(options.gib * GIB)
        for host in _HOSTS if options.btrfs else ():
            disk = region.folder / "hosts" / host / "volumes"
            disks.enter_context(btrfs_at(disk, 3 * size + GIB))
        trial = Trial(region, size)
        for _ in range(options.runs):
            for name, runs in pauses.items():
                runs.append(trial.plain() if name == "plain" else trial.move(name, random))
                say(f"{name}: {runs[-1]:.2f} s")
    plain = median(pauses["plain"])
    results = {
        name: {"pause_s": round(median(runs), 2), "of_plain": round(median(runs) / plain, 2)}
        for name, runs in pauses.items()
    }
    show(results, options.json)
    return 0
