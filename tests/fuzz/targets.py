"""Each target gives bytes to one of our parsers. It may refuse them, but must not crash."""

import json
import os
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from opentwine.formats import compose
from opentwine.formats.documents import parse_document, read_documents, read_variables
from opentwine.formats.env_file import read_env_file
from opentwine.formats.fleet_file import parse_fleet
from opentwine.formats.json_size import ValueCounter
from opentwine.formats.series import read_samples
from opentwine.schemas import cron, references, units
from opentwine.schemas.errors import BadInput, Refusal
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_socket import FromAgent
from opentwine.store.db.address import connection_parameters
from opentwine.web.errors import first_problem

ROOT = Path(__file__).parents[2]
# Every temporary folder of a target begins with this.
SCRATCH = os.path.join(tempfile.gettempdir(), "opentwine-fuzz-")


def attempt(parse, *arguments, refusal=BadInput):
    try:
        return parse(*arguments)
    except refusal as error:
        assert str(error).encode(), "a refusal must say something that can be printed"
        return None


def documents(data):
    for document in attempt(read_documents, data, "f.yaml") or ():
        stored = json.dumps(document.document(), allow_nan=False, ensure_ascii=False).encode()
        assert parse_document(json.loads(stored)) == document


def tables(data):
    for host in attempt(parse_fleet, data, "f") or ():
        assert HostFacts.model_validate_json(host.model_dump_json()) == host
    json.dumps(attempt(read_samples, data, "f.csv"), allow_nan=False)


def variables(data):
    attempt(read_env_file, data, ".env")
    attempt(read_variables, data, "f")


def compose_file(data):
    with tempfile.TemporaryDirectory(prefix=SCRATCH) as folder:
        (path := Path(folder, "compose.yaml")).write_bytes(data)
        Path(folder, "a.env").write_text("A=1\n")
        converted = attempt(compose.convert, [str(path)], compose.Options())
    for job in converted[0] if converted else ():
        parse_document(job)


def words(data):
    """The small languages inside a document, and a database's URL."""
    text = data.decode(errors="replace")
    for parse in (units.parse_bytes, units.parse_duration, units.parse_cores, units.parse_time):
        attempt(parse, text, refusal=ValueError)
    for parse in (units.parse_share, references.placeholder_paths, references.template_paths):
        attempt(parse, text, refusal=ValueError)
    if schedule := attempt(cron.check_cron, text, refusal=ValueError):
        assert cron.next_run(schedule, datetime(2030, 1, 1, tzinfo=UTC))
    attempt(connection_parameters, text)


def agent_message(data):
    with suppress(Refusal):
        ValueCounter().add(data)
        try:
            FromAgent.model_validate_json(data).encode()
        except ValidationError as error:
            assert str(first_problem(error)).encode()


_COMPOSE = b"""x-a: &a {restart: always, environment: [A=${B:-c}, D]}
services:
  web:
    <<: *a
    image: nginx:1
    command: sh -c 'echo "$$A"'
    ports: ["80:80", "127.0.0.1:8000-8001:90-91/udp", {target: 1, published: "2"}]
    env_file: a.env
    volumes: [data:/data, ./a.env:/etc/a:ro, {type: tmpfs, target: /t}]
    depends_on: {db: {condition: service_healthy}}
    deploy: {replicas: 2, resources: {limits: {cpus: "0.5", memory: 1g}}}
  db:
    extends: {service: side}
    healthcheck: {test: [CMD, a], interval: 1m30s, retries: 3}
    secrets: [key]
  side: {image: a, user: "1:2", stop_grace_period: 5s, ulimits: {nofile: 1}, cap_add: [NET_RAW]}
volumes: {data: }
secrets: {key: {file: a.env}}
"""
_BEAT = {
    "host": "a",
    "agent_id": "a",
    "boot_id": "1",
    "attempts": [{"job": "a", "index": 0, "generation": 1, "serial": 1, "state": "running"}],
    "descriptions": [{"job": "a", "index": 0, "generation": 1, "spec": {"command": ["a"]}}],
}
# Each target, and inputs to start from.
TARGETS = {
    documents: [
        *(ROOT / "examples/fields.yaml").read_bytes().split(b"---\n"),
        (ROOT / "examples/web.yaml").read_bytes(),
        b"kind: variables\ndefaults: {a: 1}\n---\nkind: job\nname: a${var.a}\ncommand: [a]\n",
    ],
    tables: [
        b'name,dc,cpu,memory,watts,labels,x\na,e,1.5,64Gi,300,"a=b,c=d",y\nb,w,"1,024",1Ti,,,\n',
        b"sep=;\nname;memory_gib;gpus\na;1,5;2\n",
        b"hosts:\n- &a {name: a, cpu: 2, labels: {a: b}}\n- <<: *a\n  name: b\n",
        b"timestamp,value\n2024-07-31 13:30:00,1.5\n1722432600000,2e3\n",
    ],
    variables: [b"export A='b'\n# c\nD=\"e\\n\" # f\nG\n", b"a: 1\nb: [c]\n"],
    compose_file: [_COMPOSE],
    words: [
        *(b"1.5Gi", b"1h30m", b"250m", b"25%", b"2030-01-01T00:00:00+01:00"),
        *(b"*/5 1-3 31 2 mon", b"0 0 29 feb */2", b"${jobs.a.ports.b}"),
        b"{% for t in jobs['a'].tasks %}{{ t.address | upper }}{% endfor %}",
        b"postgresql://a:b%20@c:1,[::1]:2/d?sslmode=require&host=e:3",
    ],
    agent_message: [json.dumps({"call": 1, "heartbeat": _BEAT}).encode(), b'{"watch": {"a": ""}}'],
}
