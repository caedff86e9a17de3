"""Installs one conda-forge package: `python -m opentwine.workers.dev.fetch SPEC PREFIX`.

It runs as a separate process so that it can be interrupted, and the solver's memory is freed.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import rattler


async def fetch(spec: str, prefix: Path) -> None:
    with tempfile.TemporaryDirectory(dir=prefix.parent, prefix=".download-") as downloads:
        records = await rattler.solve(
            [os.environ.get("TW_CONDA_CHANNEL") or "conda-forge"],
            [spec],
            gateway=rattler.Gateway(Path(downloads, "index"), show_progress=sys.stderr.isatty()),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        print(f"Downloading {megabytes:.0f} MB for {prefix.name}", file=sys.stderr)
        await rattler.install(
            records,
            prefix,
            cache_dir=Path(downloads, "packages"),
            execute_link_scripts=False,
            show_progress=sys.stderr.isatty(),
        )


if __name__ == "__main__":
    status = 1
    try:
        asyncio.run(fetch(sys.argv[1], Path(sys.argv[2])))
        status = 0
    except (Exception, KeyboardInterrupt) as error:
        print(" ".join(str(error).split()), flush=True)
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
