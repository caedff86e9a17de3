"""Stand-ins for Docker Hub's `postgres` and `python`, made of this machine's programs."""

import os
import re
import subprocess
import sys
from pathlib import Path

from opentwine.workers.dev.tools import POSTGRES, find_tool
from support.images import GROUP, PASSWD, busybox_image, entry, folder, link, run

# The part of the stock entrypoint's documented behaviour that the example relies on.
_ENTRYPOINT = """#!/bin/sh -e
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    initdb --no-sync --encoding=UTF8 --username="$POSTGRES_USER" \\
        --pwfile="$POSTGRES_PASSWORD_FILE" $POSTGRES_INITDB_ARGS
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
fi
exec "$@"
"""
_LOADED_FILES = """
import sys, http.server, json, psycopg, encodings.idna, encodings.ascii, encodings.latin_1
for module in list(sys.modules.values()):
    print(*(getattr(module, name, "") for name in ("__file__", "__cached__")), sep="\\n")
print(*(line.split(maxsplit=5)[-1] for line in open("/proc/self/maps")), sep="")
"""


def _copies(paths):
    """The files where they are on this machine, with the libraries that they load."""
    files = {Path(path) for path in paths if os.path.isabs(path) and os.path.isfile(path)}
    binaries = [file for file in files if ".so" in file.name or file.parent.name == "bin"]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    files |= {Path(os.path.normpath(found)) for found in re.findall(r"(/\S+) \(0x", listing)}
    first_name = {}
    for file in sorted(files):
        name, original = str(file).lstrip("/"), first_name.setdefault(file.resolve(), file)
        yield (
            entry(name, file.read_bytes(), mode=0o755) if original == file else link(name, original)
        )


def postgres_image(layout):
    programs = find_tool(POSTGRES).resolve().parent
    share, modules = map(Path, run(programs / "pg_config", "--sharedir", "--pkglibdir").split())
    needed = [programs / name for name in ("postgres", "initdb", "pg_isready")]
    needed += [modules / "plpgsql.so", modules / "dict_snowball.so", "/usr/share/zoneinfo/UTC"]
    needed += [*share.glob("*"), *share.glob("t[is]*/**/*"), *share.glob("extension/plpgsql*")]
    return busybox_image(
        layout,
        *_copies(needed),
        entry("etc/passwd", PASSWD + "postgres:x:70:70::/var/lib/postgresql:/bin/sh\n"),
        entry("etc/group", GROUP + "postgres:x:70:\n"),
        folder("var/run/postgresql", uid=70, gid=70),
        entry("bin/docker-entrypoint.sh", _ENTRYPOINT, mode=0o755),
        Entrypoint=["docker-entrypoint.sh"],
        Cmd=["postgres"],
        Env=[f"PATH={programs}:/bin", "PGDATA=/var/lib/postgresql/data"],
    )


def python_image(layout):
    """With just the modules that a small web app with psycopg loads."""
    import psycopg

    python = Path(sys.executable).resolve()
    loaded = run(sys.executable, "-c", _LOADED_FILES).splitlines()
    # Python finds its standard library by these two.
    landmarks = [os.__file__, *Path(os.__file__).parent.glob("lib-dynload/_json*")]
    return busybox_image(
        layout,
        *_copies([python, *loaded, *landmarks]),
        link("bin/python3", python),
        Cmd=["python3"],
        Env=["PATH=/bin", f"PYTHONPATH={Path(psycopg.__file__).parents[1]}"],
    )
