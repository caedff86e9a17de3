import pytest

from opentwine.formats.documents import parse_job
from opentwine.schemas.controller import Controller
from opentwine.schemas.errors import BadInput


def job(controller):
    return parse_job(
        {"name": "db", "command": ["db"], "ports": {"http": "auto"}, "controller": controller}
    )


@pytest.mark.parametrize(
    ("controller", "complaint"),
    [
        ({}, "exactly one of name and builtin"),
        ({"name": "a", "builtin": "etcd"}, "exactly one of name and builtin"),
        ({"name": "a", "port": "http"}, "port is not a setting of a named controller"),
        ({"builtin": "etcd", "http": "/x"}, "http is not a setting of the etcd controller"),
        ({"builtin": "etcd", "timeout": "0s"}, "between 1s and 1h"),
        ({"builtin": "etcd", "port": "client"}, "client"),
        ({"builtin": "probe"}, "exactly one of http and command"),
        ({"builtin": "probe", "http": "/x"}, "http needs port"),
        ({"builtin": "probe", "http": "x", "port": "http"}, "not a path"),
        ({"builtin": "probe", "command": ["x"], "drain": {}}, "drain hook needs"),
        ({"builtin": "probe", "command": ["x"], "drain": {"http": "/", "port": "adm"}}, "adm"),
        ({"builtin": "shards"}, "exactly one of shards and http"),
        ({"builtin": "shards", "shards": {0: ["a"]}, "max_down": 0}, "at least one task"),
        ({"name": "a", "tls": {}}, "tls is not a setting of a named controller"),
        ({"builtin": "etcd", "tls": {"cert": "c"}}, "both cert and key"),
        ({"builtin": "etcd", "tls": {"ca": "/etc/ca.pem"}}, "name of a secret, not a path"),
        ({"builtin": "etcd", "tls": {"server_name": "${task.name}"}}, "must be a host name"),
        ({"builtin": "etcd", "auth": {"user": "root"}}, "either user and password, or token"),
        ({"builtin": "etcd", "auth": {}}, "either user and password, or token"),
        ({"builtin": "patroni", "auth": {"token": "t"}}, "not a token"),
        ({"builtin": "zookeeper", "auth": {"token": "t"}}, "auth is not a setting"),
        ({"builtin": "probe", "command": ["x"], "tls": {}}, "tls and auth go with http"),
    ],
)
def test_settings_that_do_not_fit_are_refused(controller, complaint):
    with pytest.raises(BadInput, match=complaint):
        job(controller)


def test_a_shard_map_survives_being_stored_as_json():
    settings = job({"builtin": "shards", "shards": {"0": ["a", 1]}, "max_down": "5%"}).controller
    assert settings.shards == {0: ["a", "1"]}
    assert Controller.model_validate(settings.document()) == settings
