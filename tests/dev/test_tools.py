"""Finding and fetching programs, from a conda channel that the test builds."""

import hashlib
import io
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from opentwine.schemas.errors import Unavailable
from opentwine.workers.dev.tools import Tool, find_tool, search_path

GREETER = Tool("greeter", "2.1", ("greeter",), oldest=(2, 0))


def script(version):
    return f"#!/bin/sh\necho greeter {version}\n"


@pytest.fixture
def channel(tmp_path, monkeypatch):
    folder = tmp_path / "channel/noarch"
    folder.mkdir(parents=True)
    index = {"name": "greeter", "version": "2.1", "build": "0", "build_number": 0, "depends": []}
    index |= {"subdir": "noarch", "noarch": "generic"}
    paths = {"paths_version": 1, "paths": [{"_path": "bin/greeter", "path_type": "hardlink"}]}
    files = {
        "bin/greeter": script("2.1"),
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps(paths),
    }
    package = folder / "greeter-2.1-0.tar.bz2"
    with tarfile.open(package, "w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    record = index | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    (folder / "repodata.json").write_text(json.dumps({"packages": {package.name: record}}))
    monkeypatch.setenv("TW_CONDA_CHANNEL", folder.parent.as_uri())
    monkeypatch.setenv("TW_TOOLS_DIR", str(tmp_path / "tools"))
    return package


@pytest.mark.parametrize(
    ("content", "taken"),
    [(script("2.0"), True), (script("1.9"), False), ("#!/bin/sh\nexit 1\n", False)],
    ids=["new enough", "too old", "broken"],
)
def test_a_program_on_path_is_taken_only_if_usable(channel, tmp_path, monkeypatch, content, taken):
    own = tmp_path / "greeter"
    own.write_text(content)
    own.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert find_tool(GREETER) == (own if taken else tmp_path / "tools/greeter-2.1/bin/greeter")


def test_a_tool_wanted_by_several_at_once_is_fetched_once(channel, capfd):
    with ThreadPoolExecutor(3) as pool:
        (found,) = set(pool.map(find_tool, [GREETER] * 3))
    assert capfd.readouterr().err.count("Downloading") == 1
    on_path = [os.path.realpath(f"{folder}/greeter") for folder in search_path().split(os.pathsep)]
    assert str(found) in on_path


def test_a_failed_fetch_says_what_to_do_and_spoils_no_later_one(channel):
    whole = channel.read_bytes()
    channel.write_bytes(whole[:100])
    with pytest.raises(Unavailable, match=r"could not fetch greeter 2\.1.*put greeter on PATH"):
        find_tool(GREETER)
    channel.write_bytes(whole)
    assert find_tool(GREETER).read_text() == script("2.1")
