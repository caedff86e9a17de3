"""What each release has left behind: one folder of gzipped text for each version."""

import gzip
import shutil
from pathlib import Path

from temporalio.workflow import _Definition

from opentwine.workflows.registry import MAIN_WORKFLOWS, SHARD_WORKFLOWS

FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(path.name for path in FOLDER.glob("*/"))


def registered_workflows():
    return {
        _Definition.must_from_class(each).name: each for each in MAIN_WORKFLOWS + SHARD_WORKFLOWS
    }


def recorded_workflows(release):
    return {path.name.split(".")[0] for path in (FOLDER / release).glob("[A-Z]*.json.gz")}


def read(release, name):
    return gzip.decompress((FOLDER / release / f"{name}.gz").read_bytes()).decode()


def write(release, texts):
    folder = FOLDER / release
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, text in texts.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    return folder
