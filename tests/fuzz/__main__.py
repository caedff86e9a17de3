"""Fuzzes the parsers with atheris: `python -m fuzz SECONDS [TARGET ...]`. See scripts/fuzz."""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["opentwine"], enable_loader_override=False):
    from fuzz import targets

FOUND = Path(__file__).with_name("found")


def confine(event, arguments):
    """A Compose file names other files, and a generated one must not read this machine's."""
    if event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], str | Path):
        path = os.path.abspath(arguments[0])
        allowed = (targets.SCRATCH, sys.prefix, sys.base_prefix, str(targets.ROOT))
        if not path.startswith(allowed):
            raise PermissionError(13, "Permission denied", path)


def fuzz(target, seconds):
    corpus = Path(tempfile.mkdtemp(prefix=targets.SCRATCH))
    for number, seed in enumerate(targets.TARGETS[target]):
        (corpus / str(number)).write_bytes(seed)
    FOUND.mkdir(exist_ok=True)
    options = [
        f"-artifact_prefix={FOUND}/{target.__name__}-",
        f"-dict={FOUND.with_name('words.dict')}",
        "-timeout=60",
        "-max_len=4096",
        "-verbosity=0",
    ]
    runs = itertools.count()

    def run(data):
        # libFuzzer's own limit is on the clock's time, of which a busy machine gives little.
        if time.process_time() > float(seconds):
            print(f"{target.__name__}: {next(runs):,} inputs, and no failure", flush=True)
            for each in corpus.iterdir():
                each.unlink()
            corpus.rmdir()
            os._exit(0)
        next(runs)
        target(data)

    sys.addaudithook(confine)
    atheris.Setup([sys.argv[0], str(corpus), *options], run)
    atheris.Fuzz()


def main(seconds, *names):
    by_name = {target.__name__: target for target in targets.TARGETS}
    children = []
    for name in names or by_name:
        # libFuzzer ends its process, so each target has one of its own.
        if not (child := os.fork()):
            os.nice(10)
            fuzz(by_name[name], seconds)
        children.append(child)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    sys.exit(any(statuses))


main(*sys.argv[1:])
