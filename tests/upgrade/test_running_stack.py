"""Workflows continue as new in the middle of their work, and mismatched versions say so.

The other long-lived workflows are forced to continue as new in their own tests, under tests/e2e.
"""

import subprocess
import sys

import pytest

from opentwine.schemas.messages.agent_api import ENROL_PATH, HEARTBEAT_PATH, PROTOCOL
from support.stack import clean_environment
from support.waiting import wait_until
from upgrade.scenes import QUIET, Scenes


@pytest.fixture(scope="module")
def scenes(new_module_stack):
    # So short that no run lasts beyond its second look.
    env = QUIET | {"TW_HISTORY_LIMIT": "12"}
    scenes = Scenes(new_module_stack(hosts=0, simulated=3, shards=2, env=env))
    with scenes.api:
        yield scenes


def test_a_shard_migration_and_a_swap_finish_across_continue_as_new(scenes):
    scenes.hold_restart("held")
    # A migration continues as new only if it has to wait, so the old shard must not hand over.
    old_shard = scenes.api.entitlements.status("default").shard
    scheduler = "scheduler" if old_shard == "shard-1" else "scheduler-2"
    scenes.stack.crash(scheduler)
    scenes.change_shard()
    wait_until(lambda: scenes.has_continued("ShardMigration"))
    scenes.stack.start(scheduler)
    scenes.swap_hosts("held", lambda: wait_until(lambda: scenes.has_continued("HostSwap")))
    assert scenes.has_continued("JobControl")


def test_a_global_rollout_finishes_across_continue_as_new(scenes):
    assert scenes.roll_globally("everywhere").state == "succeeded"
    wait_until(lambda: scenes.has_continued("GlobalRollout"))


@pytest.mark.parametrize(("theirs", "older"), [(PROTOCOL + 1, "server"), (PROTOCOL - 1, "agent")])
def test_another_protocol_is_named_whatever_else_its_messages_hold(scenes, theirs, older):
    token = scenes.api.tokens.create(role="host", host="other").token
    with scenes.stack.http_as(token) as http:
        for path in (ENROL_PATH, HEARTBEAT_PATH):
            reply = http.post(path, json={"protocol": theirs, "facts": ["of another shape"]})
            assert reply.status_code == 409
            message = reply.json()["error"]["message"]
            assert f"protocol {theirs} and the server {PROTOCOL}: upgrade the {older}" in message


def test_an_agent_of_a_later_protocol_exits_with_what_to_do(scenes, tmp_path):
    later = (
        "import runpy, opentwine.schemas.messages.agent_api as api; api.PROTOCOL += 1; "
        "runpy.run_module('opentwine.workers.agent', run_name='__main__')"
    )
    env = clean_environment() | {
        "TW_URL": scenes.stack.env["TW_URL"],
        "TW_TOKEN": scenes.api.tokens.create(role="host", host="later").token,
        "TW_AGENT_NAME": "later",
        "TW_AGENT_DIR": str(tmp_path),
        "TW_AGENT_ADDRESS": "127.0.0.1",
        "TW_AGENT_DEV": "1",
    }
    done = subprocess.run(
        [sys.executable, "-P", "-c", later], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert "upgrade the server" in done.stderr and "Traceback" not in done.stderr
