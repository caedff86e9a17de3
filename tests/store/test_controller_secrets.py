"""The secrets that a job's built-in controller names."""

import pytest
from pydantic import SecretStr

from opentwine.activities import job_commands
from opentwine.activities.builtin_controllers import read_credentials
from opentwine.formats.documents import parse_job
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import BadInput, Conflict
from opentwine.sdk.testing import make_request
from opentwine.store.shard import secrets

KEY = SecretStr("k" * 32)
CONTROLLER = {"builtin": "etcd", "tls": {"ca": "ca"}, "auth": {"user": "u", "password": "password"}}
SPEC = parse_job(
    {
        "name": "db",
        "command": ["db"],
        "secrets": {"password": {"env": "PASSWORD"}},
        "controller": CONTROLLER,
    }
)


def set_secrets(database, **values):
    database.run(job_commands.set_secrets, SYSTEM, KEY, "default", values)


def apply(database):
    database.run(job_commands.apply, job_commands.Origin(SYSTEM), SPEC)


def test_they_must_exist_and_cannot_be_deleted(database):
    set_secrets(database, password="old")
    with pytest.raises(BadInput, match="uses the secret ca"):
        apply(database)
    set_secrets(database, ca="old")
    apply(database)
    with pytest.raises(Conflict, match="job db still uses the secret ca"):
        database.run(secrets.delete_secret, SYSTEM, "default", "ca")


def test_a_task_is_asked_with_the_values_that_it_has_and_the_newest_of_the_others(database):
    set_secrets(database, ca="old", password="old")
    apply(database)
    set_secrets(database, ca="new")
    assert database.run(lambda tx: tx.value("SELECT revision FROM jobs")) == 1
    set_secrets(database, password="new")
    wire = database.run(read_credentials, KEY, SPEC, make_request(1, job="db"))
    assert (wire.by_revision[1].password, wire.newest.password) == ("old", "new")
    assert wire.by_revision[1].pems["ca"] == wire.newest.pems["ca"] == "new"
