import json
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from opentwine.formats.compose import Options, convert
from opentwine.formats.compose.interpolation import interpolate
from opentwine.formats.documents import parse_job, read_documents
from opentwine.formats.env_file import read_env_file
from opentwine.formats.writing import as_yaml
from opentwine.schemas.errors import BadInput
from opentwine.workers.dev.tools import find_tool
from support.docker_compose import COMPOSE

LIBRARY = Path(__file__).with_name("library")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a project whose first service, `a`, has these keys. Returns jobs and notes."""
    monkeypatch.chdir(tmp_path)

    def run(keys="", *, others="", top="", files=None, **options):
        text = f"services:\n  a: {{image: app, {keys}}}\n  {others}\n{top}\n"
        for name, content in {"compose.yaml": text, **(files or {})}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        jobs, notes = convert(["compose.yaml"], Options(**options))
        assert read_documents(as_yaml(jobs).encode(), "jobs.yaml") == [*map(parse_job, jobs)]
        return {job["name"]: job for job in jobs}, "\n".join(notes)

    return run


def test_a_project_imports_like_the_one_that_compose_itself_resolves(tmp_path):
    """Compose does the anchors, variables, env files, `extends`, `include` and the override."""
    command = [find_tool(COMPOSE), "config"]
    resolved = subprocess.check_output(command, cwd=LIBRARY, env={"HOME": str(tmp_path)})
    (tmp_path / "resolved.yaml").write_bytes(resolved)
    ours, _ = convert([str(LIBRARY)], Options())
    theirs, _ = convert([str(tmp_path / "resolved.yaml")], Options())
    # Compose makes the paths of mounts absolute, and those are never read.
    for job in ours + theirs:
        job["files"] = job.get("files", {}).get("/etc/motd")
    assert {job["name"]: job for job in ours} == {job["name"]: job for job in theirs}
    assert len(ours) == 4


def test_mounted_files_are_found_from_the_file_that_names_them():
    jobs = {job["name"]: job for job in convert([str(LIBRARY)], Options())[0]}
    assert jobs["web-app"]["files"]["/etc/app.ini"] == {"text": "[app]\n\tworkers = 4\n"}
    assert list(jobs["db"]["files"]) == ["/docker-entrypoint-initdb.d/01-tables.sql"]


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ('command: a "b c" d\\ e', {"args": ["a", "b c", "d e"]}),
        ("command: 'sh -c \"echo \\$$X\"'", {"args": ["sh", "-c", "echo $X"]}),
        ("entrypoint: /run it, command: [x]", {"command": ["/run", "it"], "args": ["x"]}),
        ("entrypoint: [''], command: x y", {"command": ["x", "y"], "args": None}),
        (
            "environment: {A: True, B: 'True', C: 1.10}",
            {"env": {"A": "true", "B": "True", "C": "1.10"}},
        ),
        ("ports: [22:22, 80]", {"ports": {"port-22": {"to": 22, "host": 22}, "http": {"to": 80}}}),
        ("ports: ['[::1]:81:80'], expose: [80]", {"ports": {"http": {"to": 80, "host": 81}}}),
        ("ports: ['127.0.0.1::80']", {"ports": {"http": {"to": 80}}}),
        ("ports: [{target: 1, published: 2, name: A_b}]", {"ports": {"a-b": {"to": 1, "host": 2}}}),
        ("network_mode: host, expose: [80]", {"network": None, "ports": {"http": 80}}),
        ("mem_limit: 1.5G, cpus: .25", {"resources": {"cpu": 0.25, "memory": "1536Mi"}}),
        (
            "mem_reservation: 64m, gpus: [{count: 2}]",
            {"resources": {"cpu": 1, "memory": "64Mi", "gpu": 2}},
        ),
        ("scale: 0", {"count": 0}),
        (
            "read_only: true, tmpfs: '/run:size=1m', volumes: [{type: tmpfs, target: /t}, /v/c]",
            {"read_only": True, "scratch": {"t": "/t", "v-c": "/v/c", "run": "/run"}},
        ),
        (
            "entrypoint: /e, user: u, pre_start: [{command: up now, environment: [A=1]}, "
            "{image: tools, entrypoint: [fix], user: root}]",
            {
                "init": [
                    {"name": "step-1", "command": ["/e"], "args": ["up", "now"], "user": "u"}
                    | {"env": {"A": "1"}},
                    {"name": "step-2", "image": "tools", "command": ["fix"], "user": "root"},
                ]
            },
        ),
        ("deploy: {mode: global}", {"type": "system"}),
        ("deploy: {update_config: {parallelism: 0}}", {"update": {"max_unavailable": "100%"}}),
        ("healthcheck: {test: [NONE], interval: 1s}", {"health": None}),
        (
            "healthcheck: {test: [CMD, x], timeout: 1m1s, retries: 500}",
            {"health": {"command": ["x"], "timeout": "61s", "failures": 100}},
        ),
        ("cap_add: [cap_net_admin]", {"capabilities": {"add": ["NET_ADMIN"]}}),
        ("container_name: My_App, hostname: a", {"aliases": ["my_app"], "hostname": "a"}),
    ],
)
def test_a_key_becomes_its_field(imported, keys, fields):
    job = imported(keys)[0]["a"]
    assert {name: job.get(name) for name in fields} == fields


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ("privileged: true", "a.privileged: is not carried over: no task is privileged"),
        ("tmpfs: /dev/shm", "a.tmpfs[0]: is not carried over: in a job, scratch.dev-shm"),
        ("pre_start: [{command: x, privileged: true}]", "[0].privileged: is not carried over"),
        ("scale: 2, pre_start: [{command: x}]", "runs in every task"),
        ("network_mode: 'container:other'", "because other is not imported as a job"),
        ("privilged: true", "did you mean privileged?"),
        ("from_the_future: {a: b}", "a.from_the_future: is not carried over"),
        ("deploy: {resources: {limits: {gpus: 1}}}", "limits.gpus: is not carried over"),
        ("networks: {n: {ipv4_address: 10.0.0.2}}", "n.ipv4_address: is not carried over"),
        ("ports: [80:80, 81:80]", "a.ports[1]: is not carried over"),
        ("ports: [1-999:1-999]", "at most 256 ports"),
        ("ports: ['127.0.0.1:80:80']", "not only on 127.0.0.1"),
        ("user: '${UID}:${GID}'", "the variable UID is not set"),
        ("user: 'a b'", "a.user: is not carried over: in a job, user: 'a b' is not a user"),
        ("stop_signal: SIGRTMIN+3", "a.stop_signal: is not carried over"),
        ("environment: [UNSET]", "UNSET is not set here"),
        ("environment: {DB_PASSWORD: x}", "credentials in DB_PASSWORD"),
        ("command: start && more", "'&& more' is not carried over"),
        ("restart: 'no'", "set type: batch"),
        ("env_file: absent.env", "there is no file absent.env"),
        ("build: .", "a.build: is not carried over: OpenTwine builds no images"),
        ("healthcheck: {interval: 5s}", "HEALTHCHECK is not used"),
        ("logging: {driver: syslog}", "a.logging: is not carried over"),
        ("mem_limit: 1g, mem_reservation: 1m", "a.mem_reservation: is not carried over"),
        ("volumes: [/var/run/docker.sock:/d.sock]", "there is no Docker here"),
        (f"labels: {json.dumps([f'l{n}=x' for n in range(65)])}", "l64: is not carried over"),
    ],
)
def test_what_is_not_carried_over_is_named_with_what_to_do(imported, keys, says):
    jobs, notes = imported(keys)
    assert says in notes and "compose.yaml:2: services.a" in notes
    assert jobs["a"]["image"] == "app"


@pytest.mark.parametrize(
    ("mount", "files", "volumes", "says"),
    [
        ("./conf/a.ini:/etc/a.ini:ro", ["/etc/a.ini"], None, ""),
        ("'${PWD}/conf:/etc/app/:ro,z'", ["/etc/app/a.ini", "/etc/app/more/b"], None, ""),
        ("./conf/a.ini:/etc/a.ini", ["/etc/a.ini"], None, "lost when it restarts"),
        ("./absent.ini:/etc/a.ini", [], None, "absent.ini is missing"),
        ("./absent:/etc/app:ro", [], None, "absent is missing"),
        ("./absent:/var/lib/db", [], {"db": {"path": "/var/lib/db"}}, "absent is missing"),
        ("./empty:/data", [], {"data": {"path": "/data"}}, "becomes an empty volume"),
        ("./logo.png:/logo.png", [], None, "logo.png is not UTF-8 text"),
        ("/etc/passwd:/etc/passwd:ro", [], None, "cannot see the host's /etc/passwd"),
        ("~/media:/media", [], {"media": {"path": "/media"}}, "folder of the Docker host"),
        ("/app/node_modules", [], None, "would hide the image's files"),
        ("my_data:/data", [], {"my-data": {"path": "/data"}}, "starts empty"),
    ],
)
def test_a_mount_becomes_files_or_a_volume_or_a_warning(imported, mount, files, volumes, says):
    present = {"conf/a.ini": "a", "conf/more/b": "b", "empty/.gitkeep": "", "logo.png": b"\x89PNG"}
    jobs, notes = imported(f"volumes: [{mount}]", top="volumes: {my_data: }", files=present)
    assert (list(jobs["a"].get("files", ())), jobs["a"].get("volumes")) == (files, volumes)
    assert says in notes if says else "a.volumes" not in notes


def test_source_code_that_is_mounted_over_its_build_stays_in_the_image(imported):
    files = {"main.py": "", "settings/a.ini": "a"}
    jobs, notes = imported("build: ., volumes: [.:/app, ./settings:/etc/a:ro]", files=files)
    assert list(jobs["a"]["files"]) == ["/etc/a/a.ini"] and "volumes" not in jobs["a"]
    assert "volumes[0]: is not carried over: . is part of the build" in notes


def test_a_volume_that_two_services_share_is_said_to_be_separate(imported):
    other = "b: {image: app, volumes: [shared:/in]}"
    notes = imported("volumes: [shared:/out]", others=other, top="volumes: {shared: }")[1]
    assert "a.volumes[0]: is not shared with b" in notes


@pytest.mark.parametrize(
    ("client", "port"),
    [
        ("environment: {URL: 'pg://u:p@a:6432/x'}", 6432),
        ("environment: {DB_HOST: a, DB_PORT: 7000}", 7000),
        ("environment: {API: 'http://a/v1'}", 80),
        ("command: wait-for a 5000", 5000),
        ("volumes: [./proxy.conf:/p.conf]", 9000),
        ("environment: {URL: 'pg://a:1234@data:1/x', OTHER: 'beta:2000'}", None),
    ],
)
def test_a_port_that_another_service_connects_to_is_declared(imported, client, port):
    files = {"proxy.conf": "fastcgi_pass a:9000;"}
    jobs, notes = imported(others=f"b: {{image: app, {client}}}", files=files)
    assert [each["to"] for each in jobs["a"].get("ports", {}).values()] == [port] * bool(port)
    assert (f"a: gets the port {port}" if port else "a: has no port") in notes


def test_names_are_made_valid_and_the_old_ones_still_resolve(imported):
    others = "My_DB: {image: 'postgres:17'}\n  my-db: {image: app, secrets: [the_key]}"
    top = "secrets: {the_key: {file: k.txt}}"
    jobs, notes = imported("depends_on: [My_DB]", others=others, top=top, prefix="shop")
    assert {name: job["aliases"] for name, job in jobs.items()} == {
        "shop-a": ["a"],
        "shop-my-db-2": ["my_db"],
        "shop-my-db": ["my-db"],
    }
    assert jobs["shop-a"]["after"] == ["shop-my-db-2"]
    assert jobs["shop-my-db-2"]["ports"] == {"port-5432": {"to": 5432}}
    assert jobs["shop-my-db"]["secrets"] == {"shop-the-key": {"file": "/run/secrets/the_key"}}
    assert "`tw secret set shop-the-key --from-file k.txt`" in notes


@pytest.mark.parametrize(
    ("options", "names"),
    [({}, "a"), ({"profiles": ["p"]}, "ab"), ({"environment": {"COMPOSE_PROFILES": "q,p"}}, "ab")],
)
def test_a_profile_is_imported_only_when_it_is_active(imported, options, names):
    jobs, notes = imported(others="b: {image: app, profiles: [p]}", **options)
    assert "".join(jobs) == names and ("pass --profile p" in notes) == (names == "a")


def test_the_shell_wins_over_the_env_file(imported):
    files = {".env": "A=file\nB=file"}
    jobs, _ = imported("environment: [A, B]", files=files, environment={"A": "shell"})
    assert jobs["a"]["env"] == {"A": "shell", "B": "file"}


@pytest.mark.parametrize(
    ("keys", "others", "says"),
    [
        ("", "b: {build: .}", "compose.yaml:3: services.b: has only build"),
        ("", "b: {image: 'x:'}", "services.b.image: cannot become a job"),
        ("user: '${U:?who?}'", "", "compose.yaml:2: services.a.user: set the variable U"),
        ("user: '${U'", "", "is not a variable"),
        ("depends_on: [bb]", "b: {image: x}", "there is no service bb"),
        ("depends_on: [b]", "b: {image: x, links: [a]}", "is a cycle"),
        ("extends: b", "b: {extends: a}", "extends itself"),
        ("extends: {file: no.yaml, service: b}", "", "no.yaml: cannot be read"),
        ("secrets: [s]", "", "s is not declared under the top-level secrets"),
        ("ports: 80", "", "a.ports: must be a list"),
        ("ports: [http]", "", "'http' is not a port"),
        ("ports: [70000]", "", "from 1 to 65535"),
        ("mem_limit: lots", "", "is not a size"),
        ("command: a 'b", "", "close the quote"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused_with_its_line(imported, keys, others, says):
    with pytest.raises(BadInput, match=r"^compose.yaml:\d+: ") as refusal:
        imported(keys, others=others)
    assert says in str(refusal.value)


def test_a_file_that_includes_itself_is_refused(imported):
    with pytest.raises(BadInput, match="includes itself"):
        imported(top="include: [b.yaml]", files={"b.yaml": "include: [compose.yaml]"})


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("$A.${A}x $$A $ $1", "a.ax $A $ $1"),
        ("${EMPTY:-d}|${EMPTY-d}|${NONE-d}|${A:-d}", "d||d|a"),
        ("${EMPTY:+p}|${EMPTY+p}|${NONE+p}|${A:+p}", "|p||p"),
        ("${EMPTY?}${A:?}", "a"),
        ("${NONE:-${NONE:-$A}}}", "a}"),
        ('${NONE:-{"x": 1}}', '{"x": 1}'),
        ("${A:-${NONE:?is not looked at}}", "a"),
    ],
)
def test_variables_are_replaced_in_every_form(text, result):
    assert interpolate(text, {"A": "a", "EMPTY": ""}, pytest.fail) == result


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_env_file_from_windows_reads_like_any_other(encoding):
    data = '# é\r\n\r\nA = é # note\r\nB="1\r\n2"\r\nC\r\n'.encode(encoding)
    entries = [entry[:3] for entry in read_env_file(data, ".env")]
    assert entries == [("A", "é", 3), ("B", "1\n2", 4), ("C", None, 6)]


def test_a_broken_env_line_is_named_but_not_shown():
    with pytest.raises(BadInput, match=r"^\.env:2: write NAME=VALUE") as refusal:
        read_env_file(b'A=1\nB="hunter2\n', ".env")
    assert "hunter2" not in str(refusal.value)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text(" \t\n\r#:-'\"\\|a1é\u201c\u00a0\ufeff\x85\u2028\x1b\U0001f600", max_size=12))
def test_any_text_is_written_so_that_it_reads_back_exactly(text):
    job = {"kind": "job", "name": "a", "command": ["x", text], "files": {"f": {"text": text}}}
    assert read_documents(as_yaml([job, job | {"name": "b"}]).encode(), "f")[0] == parse_job(job)


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


@pytest.mark.parametrize("odd", [None, "x", [None], {"k": {"k": []}}])
def test_an_odd_value_at_any_key_gives_valid_jobs_or_a_clear_refusal(tmp_path, odd):
    whole = yaml.safe_load((LIBRARY / "compose.yaml").read_text())
    for name in ("include", "x-defaults", "x-env"):
        del whole[name]
    del whole["services"]["web_app"]["extends"], whole["services"]["web_app"]["environment"]
    whole["services"]["search"] = {"image": "search"}
    environment = {"IMAGE": "library", "TAG": "1"}
    outcomes = set()
    for *parents, key in list(leaves(whole))[1:]:
        changed = section = json.loads(json.dumps(whole))
        for parent in parents:
            section = section[parent]
        section[key] = odd
        (tmp_path / "compose.json").write_text(json.dumps(changed))
        try:
            jobs, _ = convert([str(tmp_path / "compose.json")], Options(environment=environment))
            outcomes.add(all(map(parse_job, jobs)))
        except BadInput as refusal:
            assert "compose.json:1: " in str(refusal)
            outcomes.add(False)
    assert outcomes == {True, False}


def test_a_service_in_the_network_of_another_becomes_its_sidecar(imported):
    others = """b: {image: shipper, network_mode: 'service:a', depends_on: [a, db], command: [go],
    environment: {TO: 'db:7000'}, volumes: ['logs:/logs'], healthcheck: {test: 'true'}}
  c: {image: client, depends_on: [b]}
  db: {image: store}"""
    keys = "read_only: true, volumes: ['logs:/logs']"

    jobs, notes = imported(keys, others=others, top="volumes: {logs: }")

    assert list(jobs) == ["a", "c", "db"]
    assert jobs["a"]["sidecars"] == [
        {"name": "b", "image": "shipper", "args": ["go"], "env": {"TO": "db:7000"}}
        | {"read_only": False, "resources": {"cpu": 1, "memory": "1Gi"}}
    ]
    assert (jobs["a"]["after"], jobs["c"]["after"]) == (["db"], ["a"])
    assert jobs["db"]["ports"] == {"port-7000": {"to": 7000}}
    assert "becomes a sidecar of job a" in notes and "it has no health of its own" in notes
    assert "is not shared" not in notes


@pytest.mark.parametrize(
    ("keys", "because"),
    [
        ("volumes: ['logs:/elsewhere']", "the two differ in logs under volumes"),
        ("tmpfs: [/logs]", "is already used under volumes"),
        ("cap_add: [NET_ADMIN]", "the two differ in their capabilities"),
        ("depends_on: [c]", "another service must start between the two"),
    ],
)
def test_a_service_that_cannot_be_a_sidecar_stays_a_job_and_says_why(imported, keys, because):
    others = f"b: {{image: b, network_mode: 'service:a', {keys}}}\n"
    others += "  c: {image: c, depends_on: [a]}"

    jobs, notes = imported("volumes: ['logs:/logs']", others=others, top="volumes: {logs: }")

    assert list(jobs) == ["a", "b", "c"] and "sidecars" not in jobs["a"]
    assert "b.network_mode: is not carried over: it cannot be a sidecar" in notes
    assert because in notes


def test_sidecars_follow_a_chain_of_services_to_the_network_at_its_end(imported):
    others = "b: {image: b, network_mode: 'container:first', expose: [81]}\n"
    others += "  c: {image: c, network_mode: 'service:b'}"

    [job] = imported("network_mode: host, container_name: first", others=others)[0].values()

    assert [sidecar["name"] for sidecar in job["sidecars"]] == ["b", "c"]
    assert (job.get("network"), job["ports"]) == (None, {"port-81": 81})
