"""A shard with a Temporal of its own, which dies. The tests run in order, on one stack."""

import json
import subprocess

import pytest


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=2, shards=2, separate_stores=True)


def test_the_second_shard_has_stores_of_its_own_which_a_shell_can_load(stack):
    script = 'set -a; . ./env; echo "$TW_SHARD_DATABASES"'
    loaded = subprocess.check_output(["sh", "-c", script], cwd=stack.folder, text=True)
    assert loaded.strip() == stack.env["TW_SHARD_DATABASES"]
    assert list(json.loads(loaded)) == ["shard-2"]
    assert stack.get("entitlements/default")["shard"] == "shard-1"
    for name in ("postgres-shard-2", "temporal-shard-2"):
        stack.crash(name)
        assert [part for part, pid in stack.pids().items() if not pid] == [name]
        stack.start(name)
