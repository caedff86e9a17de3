from datetime import UTC, datetime, timedelta, timezone

import pytest

from opentwine.formats.documents import read_documents
from opentwine.schemas.errors import BadInput
from opentwine.schemas.pool import Lend
from opentwine.schemas.references import PLACEHOLDER, References, references


def spec(kind, fields):
    return read_documents(f"{{kind: {kind}, name: it, {fields}}}".encode(), "f.yaml")[0]


def job(fields):
    return spec("job", f"command: [run], {fields}")


def template(text):
    return f"files: {{a: {{template: true, text: '{text}'}}}}"


def assert_refused(make, field, words):
    with pytest.raises(BadInput) as caught:
        make()
    assert str(caught.value).startswith(f"f.yaml:1: {field}")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ("health: {interval: 1s}", "health", "exactly one"),
        ("ports: {a: 1}, health: {http: /, tcp: a}", "health", "not http and tcp"),
        ("health: {http: /}", "health.port", "no port"),
        ("ports: {a: 1, b: 2}, health: {http: /}", "health.port", "which port"),
        ("ports: {http: auto}, health: {tcp: htp}", "health.tcp", "did you mean http?"),
        ("ports: {a: auto}, health: {tcp: auto}", "health.tcp", "not among"),
        ("ports: {a: 1}, health: {http: ready}", "health.http", "like /ready"),
        ("health: {command: [x], interval: 0}", "health.interval", "from 10ms"),
        ("health: {command: ['${ports.a}']}", "health.command[0]", "not among"),
        ("env: {A: '${volumes.a}'}", "env.A", "not among the job's volumes"),
        ("controller: {builtin: etcd, port: a}", "controller.port", "not among"),
        ("controller: {builtin: probe, command: ['${ports.a}']}", "controller.command", "among"),
        (template("{% for %}"), "files.a.text", "line 1 of the template"),
        (template("{{ ports.a }}"), "files.a.text", "not among"),
        (template("{{ jobs[task.index] }}"), "files.a.text", "name the job"),
        (template("{% for j in jobs.values() %}{% endfor %}"), "files.a.text", "name the job"),
        (template("{% set all = jobs %}"), "files.a.text", "name the job"),
        (template("{{ jobs.my-db.address }}"), "files.a.text", "hyphen"),
        (template("{{ tasks | lenght }}"), "files.a.text", "did you mean length?"),
        (template('{% include "b" %}'), "files.a.text", "another file"),
        (template("{{" + "(" * 2000 + "}}"), "files.a.text", "template"),
        ("env: {A=B: x}", "env.A=B", "not a variable's name"),
        ("env: {A: x}, secrets: {s: {env: A}}", "secrets.s.env", "already set"),
        ("secrets: {s: {}}", "secrets.s", "where the secret goes"),
        ("secrets: {s: {file: /run/../etc/x}}", "secrets.s.file", "leads outside"),
        ("stop: {signal: SIGTREM}", "stop.signal", "did you mean TERM?"),
        ("stop: {timeout: 30}", "stop.timeout", "did you mean 30s?"),
        ("files: {a/../../b: {text: x}}", "files.a/../../b", "leads outside"),
        ("files: {/etc/a: {text: x}}", "files./etc/a", "needs an image"),
        ("files: {a: {text: x}, ./a: {text: y}}", "files../a", "already used"),
        ("files: {a: {text: x}, a/b: {text: y}}", "files.a/b", "which is a file"),
        ("files: {a: {text: x, mode: 4755}}", "files.a.mode", "like 0644"),
        ("user: root", "user", "needs an image"),
        ("type: system, host_mounts: {/a: /b}", "host_mounts", "needs an image"),
        ("image: a, host_mounts: {/a: /b}", "host_mounts", "type: system"),
        ("placement: {whole_fleet: true}", "placement.whole_fleet", "type: system"),
        ("volumes: {a: {path: data}}", "volumes.a.path", "absolute"),
        ("volumes: {a: {path: /.}}", "volumes.a.path", "is reserved"),
        ("volumes: {a: {path: //proc/x}}", "volumes.a.path", "is reserved"),
        ("volumes: {a: {path: /d}, b: {path: /d/}}", "volumes.b.path", "already used"),
        ("volumes: {a: {path: /d, owner: -R}}", "volumes.a.owner", "not a user"),
        ("resources: {gpu: 1.5}", "resources.gpu", "fraction of one"),
        ("resources: {gpu: 0.0001}", "resources.gpu", "thousandth"),
        ("resources: {gpu_models: [T4]}", "resources.gpu_models", "add gpu"),
        ("resources: {cpu: 0}", "resources.cpu", "at least 1m"),
        ("resources: {cpu: 2147484}", "resources.cpu", "2,000,000"),
        ("resources: {memory: 512}", "resources.memory", "did you mean 512Mi?"),
        ("resources: {memory: 2Pi}", "resources.memory", "1Pi"),
        ("image: --insecure", "image", "not an image"),
        ("image: docker://redis", "image", "did you mean 'redis'?"),
        ("image: 'docker-daemon:redis'", "image", "not supported"),
        ("image: 'oci:-x:1'", "image", "absolute path"),
        ("ports: {a: 80, b: 80}", "ports.b", "already the port a"),
        ("ports: {a: 65536}", "ports.a", "use auto"),
        ("update: {max_unavailable: 0%}", "update.max_unavailable", "max_surge"),
        ("update: {max_surge: 1}, volumes: {a: {path: /d}}", "update.max_surge", "volume"),
        (
            "update: {max_surge: 1, max_unavailable: 0}, " + template("{{ tasks }}"),
            "update.max_unavailable",
            "cannot surge",
        ),
        ("update: {max_surge: 1, max_unavailable: 0}, on_host_lost: wait", "update", "surge"),
        ("gang: true", "gang", "type: batch"),
        ("retries: 1", "retries", "type: batch"),
        ("schedule: '@daily'", "schedule", "type: batch"),
        ("type: batch, schedule: '0 2 * *'", "schedule", "minute, hour"),
        ("type: batch, schedule: '0 24 * * *'", "schedule", "hour '24'"),
        ("type: batch, schedule: '*/0 * * * *'", "schedule", "step"),
        ("type: batch, schedule: '0 0 30 feb *'", "schedule", "never"),
        ("type: batch, schedule: '*/90 * * * *'", "schedule", "steps from 1 to 59"),
        ("type: batch, schedule: '0 0 L jul *'", "schedule", "day 'L'"),
        ("type: batch, schedule: '0 0 * * 5#2'", "schedule", "weekday '5#2'"),
        ("type: system, autoscale: {min: 1, max: 2, target: 5%}", "autoscale", "system"),
        ("type: system, update: {max_surge: 1}", "update.max_surge", "system"),
        ("type: system, resources: {gpu: 1}", "resources.gpu", "system"),
        ("autoscale: {min: 3, max: 2, target: 5%}", "autoscale.min", "more than max"),
        ("autoscale: {min: 1, max: 2, target: 0.6}", "autoscale.target", "like 60%"),
        ("autoscale: {min: 1, max: 2, target: 5%, metric: {pushed: a}}", "autoscale.target", "200"),
        ("autoscale: {min: 1, max: 2, target: 5, metric: ram}", "autoscale.metric", "use cpu"),
        ("regions: [{name: a}, {name: a}]", "regions[1].name", "twice"),
    ],
    ids=lambda value: value[:50],
)
def test_a_job_that_breaks_a_rule_is_refused(fields, field, words):
    assert_refused(lambda: job(fields), field, words)


@pytest.mark.parametrize(
    ("kind", "fields", "field", "words"),
    [
        ("job", "args: [a]", "", "a command or an image"),
        ("entitlement", "share: it", "share", "its own"),
        ("entitlement", "share: a, profile: b", "profile", "share"),
        ("entitlement", "share: a, lend: {}", "lend", "share"),
        ("entitlement", "share: a, opportunistic: true", "opportunistic", "share"),
        ("entitlement", "share: a, quota: {hosts: 0}", "quota.hosts", "share"),
        ("entitlement", "lend: {window: 10pm-6am}", "lend.window", "22:00-06:00"),
        ("entitlement", "lend: {window: '06:00-06:00'}", "lend.window", "all day"),
        ("profile", "sysctls: {../../etc/passwd: x}", "sysctls", "with dots"),
        ("profile", "sysctls: {net..core: x}", "sysctls", "with dots"),
        ("profile", 'sysctls: {a.b: "1\\n2"}', "sysctls.a.b", "one line"),
        ("profile", "hugepages: {2M: 1}", "hugepages.2M", "2Mi"),
        ("profile", "hugepages: {2Mi: 1, 2048Ki: 1}", "hugepages.2048Ki", "same as 2Mi"),
        ("profile", "hugepages: {2Mi: -1}", "hugepages.2Mi", "at least 0"),
        ("profile", "kernel_args: ['a=$(b)']", "kernel_args[0]", "shell"),
        ("maintenance", "impact: network", "", "which hosts"),
        ("maintenance", "hosts: [a], selector: {rack: b}", "selector", "keep one"),
        ("maintenance", "hosts: [a], start: 2030-01-01 02:00", "start", "no time zone"),
        ("maintenance", "hosts: [a], start: 1900000000", "start", "not a time"),
        ("maintenance", "hosts: [a], deadline: 2030-01-01", "deadline", "no time zone"),
        ("maintenance", "hosts: [a], deadline: 3600", "deadline", "did you mean 3600s?"),
        (
            "maintenance",
            "hosts: [a], start: 2030-01-01T02:00Z, deadline: 2030-01-01T03:00+02:00",
            "deadline",
            "after start",
        ),
    ],
)
def test_a_document_that_breaks_a_rule_is_refused(kind, fields, field, words):
    assert_refused(lambda: spec(kind, fields), field, words)


@pytest.mark.parametrize(
    "fields",
    [
        "image: 'localhost:5000/a/b_c:v1.2@sha256:" + "0" * 64 + "'",
        "image: 'docker:27'",
        "image: 'oci:/srv/My images/a:1'",
        "secrets: {a: {file: /run/a}, b: {file: b, env: B}}",
        "env: {A: '${HOME} ${ports.Nope} {{ x }}'}, files: {a: {text: '{% ${ports.a}'}}",
        "env: {A: '${jobs.it.address}'}",
        "update: {max_unavailable: 0, max_surge: 10%}",
        "type: batch, schedule: '*/15 1-5,22 29 FEB mon-fri'",
        template("{% for name, port in ports.items() %}{{ port - 1 }}{% endfor %}"),
    ],
)
def test_an_unusual_but_sound_job_is_accepted(fields):
    assert job(fields).name == "it"


def test_a_health_check_is_given_the_name_of_its_port():
    assert job("ports: {web: auto}, health: {http: /}").health.port == "web"
    assert job("ports: {a: 1, b: 80}, health: {http: /, port: 80}").health.port == "b"
    assert job("ports: {a: 1, b: 80}, health: {tcp: 80}").health.tcp == "b"


def test_spellings_of_one_value_make_equal_jobs():
    short = job("stop: {signal: TERM, timeout: 90s}, resources: {cpu: 5E-01, memory: 1Gi}")
    long = job("stop: {signal: sigterm, timeout: 1m30s}, resources: {cpu: 500m, memory: 1024MiB}")
    assert short == long


@pytest.mark.parametrize(
    ("fields", "value"), [("target: 60%", 0.6), ("target: 2.5e2, metric: {pushed: a}", 250)]
)
def test_an_autoscale_target_is_a_fraction_for_cpu_and_else_a_number(fields, value):
    assert job(f"autoscale: {{min: 1, max: 2, {fields}}}").autoscale.target_value == value


def test_a_deadline_is_a_span_or_a_time():
    assert spec("maintenance", "hosts: [a], deadline: 2h").deadline == 7200
    timed = spec("maintenance", "hosts: [a], deadline: 2030-01-01 03:00 +01:00")
    assert timed.deadline == datetime(2030, 1, 1, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("window", "hours"),
    [
        (None, range(24)),
        ("00:00-24:00", range(24)),
        ("9:00-12:00", [9, 10, 11]),
        ("22:00-02:00", [0, 1, 22, 23]),
        ("22:30-00:00", [23]),
    ],
)
def test_a_lending_window_is_in_utc_and_may_pass_midnight(window, hours):
    elsewhere = timezone(timedelta(hours=5))
    times = [datetime(2030, 1, 1, hour, tzinfo=UTC).astimezone(elsewhere) for hour in range(24)]
    assert [h for h in range(24) if Lend(window=window).is_open(times[h])] == list(hours)


def test_only_the_documented_forms_are_placeholders():
    text = "${task.index} ${HOME} ${task.name} ${ ports.a} ${jobs.a-b.ports.c} ${jobs.a.tasks}"
    assert PLACEHOLDER.findall(text) == ["task.index", "jobs.a-b.ports.c"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("args: ['${jobs.a.ports.p}']", References({"a"}, {("a", "p")})),
        ("health: {command: ['${jobs.a.address}']}", References({"a"})),
        ("controller: {builtin: probe, command: ['${jobs.a.address}']}", References({"a"})),
        ("files: {a: {text: '{{ jobs.a.tasks }} ${jobs.b.address}'}}", References()),
        (template('{{ jobs["a-b"].ports.p }}'), References({"a-b"}, {("a-b", "p")})),
        (template("{{ jobs.a.tasks[0].address }}"), References({"a"}, listed_jobs={"a"})),
        (template("{{ (x or jobs.a.address).b.c }}"), References({"a"})),
        (template("{{ jobs.a | tojson }}"), References({"a"}, listed_jobs={"a"})),
        (template("{{ jobs.a.ports.items() }}"), References({"a"})),
        (template("{{ tasks[task.index] }}"), References(lists_tasks=True)),
        (template("{# tasks #}{% raw %}{{ jobs }}{% endraw %}{{ 9**9**9 }}"), References()),
    ],
)
def test_references_are_found_without_rendering(fields, expected):
    assert references(job(fields)) == expected


PRIVATE = "image: a, network: private"


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ("network: private", "network", "needs an image"),
        ("image: a, network: bridge", "network", "private"),
        ("image: a, ports: {a: {to: 80}}", "ports.a", "needs network: private"),
        (f"{PRIVATE}, ports: {{a: {{host: 80}}}}", "ports.a.to", "required"),
        (f"{PRIVATE}, ports: {{a: {{to: 0}}}}", "ports.a.to", "from 1 to 65535"),
        (f"{PRIVATE}, ports: {{a: {{to: 80}}, b: 80}}", "ports.b", "already the port a"),
        (f"{PRIVATE}, ports: {{a: {{to: 1, host: 9}}, b: 9}}", "ports.b", "already the port a"),
        ("aliases: [db, db]", "aliases[1]", "twice"),
        ("aliases: ['my db']", "aliases[0]", "not a host name"),
        ("aliases: [10.0.0.1]", "aliases[0]", "not a host name"),
        ("aliases: [localhost]", "aliases[0]", "the task itself"),
        ("workdir: /app", "workdir", "needs an image"),
        ("image: a, workdir: app", "workdir", "absolute"),
        ("image: a, hostname: 'a b'", "hostname", "not a host name"),
        ("image: a, hostname: 'a-${ports.x}'", "hostname", "not among"),
        ("image: a, capabilities: {add: [NET_ADMN]}", "capabilities.add[0]", "NET_ADMIN?"),
        ("image: a, capabilities: {add: [ALL]}", "capabilities.add", "name the capabilities"),
        ("image: a, capabilities: {add: [KILL], drop: [kill]}", "capabilities.drop", "added too"),
        ("ports: {a: 1}, health: {tcp: a, headers: {A: b}}", "health.headers", "http and https"),
        ("ports: {a: 1}, health: {https: /, headers: {'A B': c}}", "health.headers", "header"),
        (
            'ports: {a: 1}, health: {https: /, headers: {A: "b\\nC: d"}}',
            "health.headers",
            "one line",
        ),
        ("liveness: {tcp: a}", "liveness.tcp", "not among"),
        ("init: [{name: a}]", "init[0]", "needs a command or an image"),
        ("init: [{name: a, command: [b], user: c}]", "init[0].user", "needs an image"),
        (
            "init: [{name: a, image: b}], sidecars: [{name: a, image: b}]",
            "sidecars[0].name",
            "init",
        ),
        ("init: [{name: a, command: ['${ports.b}']}]", "init[0].command[0]", "not among"),
        ("init: [{name: a, image: b, resources: {cpu: 0}}]", "init[0].resources.cpu", "0.001"),
        ("scratch: {a: /a}, env: {A: '${scratch.b}'}", "env.A", "not among"),
        ("scratch: {a: /a}, volumes: {b: {path: /a}}", "scratch.a", "already used"),
        ("liveness: {command: [a], restart_after: 1m}", "liveness.restart_after", "not a field"),
    ],
)
def test_mistakes_in_networks_checks_and_container_options(fields, field, words):
    assert_refused(lambda: job(fields), field, words)


@pytest.mark.parametrize(
    ("fields", "features"),
    [
        ("aliases: [db], network: host, read_only: false, ports: {a: 1}, health: {http: /}", []),
        (PRIVATE, ["private-network"]),
        ("scratch: {a: /a}", ["parts"]),
        ("image: a, sidecars: [{name: b, image: c}]", ["parts"]),
        ("init: [{name: b, image: c}]", ["part-images", "parts"]),
        ("ports: {a: 1}, health: {http: /, headers: {A: b}}", ["https-checks"]),
        ("ports: {a: 1}, liveness: {https: /}", ["https-checks", "liveness"]),
        ("image: a, capabilities: {drop: [ALL]}", ["container-options"]),
    ],
)
def test_a_job_needs_the_features_that_it_uses(fields, features):
    assert sorted(job(fields).features) == features


def test_a_task_that_needs_no_feature_is_written_with_the_keys_that_release_0_1_0_knows():
    used = job("image: a, aliases: [b], network: host, ports: {a: 1}, health: {http: /}")
    written = used.task_part().model_dump(mode="json")
    assert set(written) == {
        *("entitlement", "type", "image", "command", "args", "user", "env", "files", "secrets"),
        *("resources", "ports", "volumes", "host_mounts", "discover", "health", "stop", "logs"),
        "on_host_lost",
    }
    assert set(written["health"]) == {
        *("http", "port", "tcp", "command", "interval", "timeout", "grace", "failures"),
        "restart_after",
    }


@pytest.mark.parametrize(
    ("step", "reserved"), [("", (1600, 292)), (", resources: {cpu: 1m, memory: 1Gi}", (1600, 1024))]
)
def test_a_task_reserves_its_sidecars_too_or_its_largest_init_step(step, reserved):
    sidecars = "[{name: a, image: a}, {name: b, image: b, resources: {cpu: 0.5, memory: 64Mi}}]"
    init = f"[{{name: c, image: c{step}}}]"
    spec = job(f"resources: {{cpu: 1, memory: 100Mi}}, sidecars: {sidecars}, init: {init}")
    assert (spec.cpu_milli, spec.memory // 2**20) == reserved


def test_a_job_that_refers_to_another_only_in_a_part_waits_for_it():
    spec = job("init: [{name: a, command: [ping, '${jobs.db.address}']}]")
    assert references(spec).jobs == {"db"}
