"""A service's ports and names, and the services that it waits for."""

import re
from collections.abc import Iterator

from ...schemas.mistakes import quoted, suggest
from ...schemas.text_fields import HOST_NAME
from .job import Job, slug
from .nodes import Node

_MAX_PORTS = 256
_PORT_NAMES = {80: "http", 443: "https"}
_SHORT_PORT = re.compile(
    r"(?:(?:(?P<address>\[[^\]]*\]|[^\[\]]*):)?(?P<published>[0-9-]*):)?"
    r"(?P<target>[0-9-]+)(?:/(?P<protocol>[A-Za-z]+))?"
)
# Compose files seldom list these ports, because clients use them by default.
_USUAL_PORTS = {
    "postgres|postgresql|postgis|pgvector|timescaledb": 5432,
    "mysql|mariadb|percona": 3306,
    "mssql|azure-sql-edge": 1433,
    "redis|redismod|valkey|keydb": 6379,
    "mongo|mongodb": 27017,
    "memcached": 11211,
    "rabbitmq": 5672,
    "nats": 4222,
    "zookeeper": 2181,
    "cassandra": 9042,
    "elasticsearch|opensearch": 9200,
    "influxdb": 8086,
    "nginx|httpd": 80,
}


def add_order(job: Job) -> None:
    """Compose starts a service after those that it depends on or links to."""
    service, after = job.service, []
    for name, node in service["depends_on"].entries().items():
        condition = node["condition"].text()
        if (other := _service(job, name, node, node["required"].flag(default=True))) is None:
            continue
        after.append(other.name)
        if condition == "service_completed_successfully":
            other.set(("type",), "batch", node)
        if node["restart"].flag():
            job.notes.drop(node["restart"], f"run `tw job restart {job.name}` when it is needed")
    for link in service["links"].items():
        if other := _service(job, link.text().partition(":")[0], link, required=True):
            after.append(other.name)
    if after:
        job.set(("after",), list(dict.fromkeys(after)), service["depends_on"])


def _service(job: Job, name: str, node: Node, required: bool) -> Job | None:
    if name in job.project.jobs:
        return job.project.jobs[name]
    known = job.project.root["services"].entries()
    if required and name not in known:
        node.fail(f"there is no service {name}: {suggest(name, known)}")
    job.notes.drop(node, f"{name} is not imported: once it is a job, add it to after")
    return None


def network_owner(job: Job) -> Job:
    """The service at the end of a chain of `network_mode: service:NAME`."""
    chain = [job]
    for link in chain:
        mode = link.service["network_mode"].text()
        for other in job.project.jobs.values():
            container = other.service["container_name"].text()
            is_named = mode in (f"service:{other.service_name}", f"container:{container}")
            if is_named and other not in chain:
                chain.append(other)
    return chain[-1]


def _is_private(job: Job) -> bool:
    return network_owner(job).service["network_mode"].text() != "host"


def add_ports(job: Job) -> None:
    service = job.service
    if _is_private(job):
        job.set(("network",), "private", service["network_mode"])
    mode = service["network_mode"].text()
    if mode.partition(":")[0] not in ("", "host", "bridge", "default", "service", "container"):
        job.notes.drop(service["network_mode"], "a job's network is either private or the host's")
    for node in service["ports"].items():
        _add_published(job, node)
    for node in service["expose"].items():
        ports, _, protocol = node.text().partition("/")
        if _is_carried(job, node, numbers := _numbers(ports, node), protocol):
            for number in numbers:
                _add_port(job, node, number)


def _add_published(job: Job, node: Node) -> None:
    name = ""
    if isinstance(node.value, dict):
        keys = ("host_ip", "published", "target", "protocol")
        address, published, target, protocol = (node[key].text() for key in keys)
        name = node["name"].text() or node["app_protocol"].text()
        if node["mode"].text() == "ingress":
            job.notes.drop(node["mode"], "the port is open only on the hosts that run a task")
    elif match := _SHORT_PORT.fullmatch(node.text().strip()):
        address, published, target, protocol = (part or "" for part in match.groups())
    else:
        node.fail(f"{quoted(node.text())} is not a port: write it like 8080:80")
    inner = _numbers(target, node)
    outer = _numbers(published, node) if published not in ("", "0") else range(0)
    if len(outer) not in (0, len(inner)):
        if len(inner) > 1:
            node.fail("the two ranges of ports must be equally long")
        job.notes.add(node, "the host's port is chosen freely: `tw endpoints` shows it")
        outer = range(0)
    if not _is_carried(job, node, inner, protocol):
        return
    if address.strip("[]") not in ("", "0.0.0.0", "::"):
        advice = "other machines can reach it, unless a firewall stops them"
        job.notes.add(node, f"is open on the host's address, not only on {address}: {advice}")
    for position, number in enumerate(inner):
        _add_port(job, node, number, outer[position] if outer else None, name)


def _numbers(text: str, node: Node) -> range:
    match = re.fullmatch("([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
        node.fail(f"{quoted(text)} is neither a port from 1 to 65535 nor a range such as 80-85")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _is_carried(job: Job, node: Node, numbers: range, protocol: str) -> bool:
    if protocol.lower() not in ("", "tcp", "udp") and _is_private(job):
        job.notes.drop(
            node, f"a private network forwards TCP and UDP: for {protocol} use network: host"
        )
    elif len(job.fields.get("ports", ())) + len(numbers) > _MAX_PORTS:
        job.notes.drop(node, f"a job has at most {_MAX_PORTS} ports: use network: host")
    else:
        return True
    return False


def _add_port(job: Job, node: Node, inner: int, outer: int | None = None, name: str = "") -> bool:
    """False if the job has this port already."""
    ports = job.fields.get("ports", {})
    port = {"to": inner} | ({"host": outer} if outer else {}) if _is_private(job) else inner
    for each, present in ports.items():
        if present == port or (not outer and isinstance(present, dict) and present["to"] == inner):
            return False
        if present == {"to": inner}:
            job.set(("ports", each), port, node)
            return True
    name = slug(name or _PORT_NAMES.get(inner, f"port-{inner}"), ports)
    job.set(("ports", name), port, node)
    return True


def _names(job: Job) -> dict[str, Node]:
    """Every name by which other containers reach the service."""
    service = job.service
    named = [service["container_name"], service["hostname"]]
    for network in service["networks"].entries().values():
        named += network["aliases"].items()
    names = {job.service_name: service} | {node.text(): node for node in named if node.text()}
    for other in job.project.jobs.values():
        for link in other.service["links"].items():
            target, _, alias = link.text().partition(":")
            if target == job.service_name and alias:
                names[alias] = link
    return {name.lower(): node for name, node in names.items()}


def add_names(job: Job) -> None:
    job.copy(("hostname",), job.service["hostname"])
    services = {name.lower() for name in job.project.jobs if name != job.service_name}
    taken = services | {
        name
        for other in job.project.jobs.values()
        for name in (other.name, *other.fields.get("aliases", ()))
    }
    aliases = []
    for name, node in _names(job).items():
        if name == job.name:
            continue
        if name in taken:
            job.notes.add(node, f"{name} is the name of another job: reach this one as {job.name}")
        elif re.fullmatch(HOST_NAME, name) and name != "localhost" and not name.isdecimal():
            aliases.append(name)
        else:
            job.notes.add(node, f"{name} cannot be a name here: reach this job as {job.name}")
    if aliases:
        job.set(("aliases",), aliases, job.service["networks"])


def add_implied_ports(job: Job) -> None:
    """In Compose a container can reach any port of another. Here a job must list its ports."""
    others = [other for other in job.project.jobs.values() if other is not job]
    if not others or job.fields.get("type") == "batch":
        return
    for number, why in _implied_ports(job, others):
        if 1 <= number <= 65535 and _add_port(job, job.service, number):
            job.notes.add(job.service, f"gets the port {number}, because {why}")
    if not job.fields.get("ports"):
        advice = "if other jobs connect to it, list the port, as in ports: {http: {to: 8080}}"
        job.notes.add(job.service, f"has no port: {advice}")


def _implied_ports(job: Job, others: list[Job]) -> Iterator[tuple[int, str]]:
    names = _names(job)
    host = rf"(?<![\w.-])(?:{'|'.join(map(re.escape, names))})"
    address = re.compile(rf"{host}(?::|:?['\"]? +(?:-p +|port=)?)([0-9]{{2,5}})(?![\w.@-])", re.I)
    url = re.compile(rf"\b(https?)://{host}(?![\w.:-])", re.I)
    for other in [*others, job]:
        why, env = f"{other.service_name} connects to it", other.fields.get("env", {})
        for text in _settings(other):
            yield from ((int(number), why) for number in address.findall(text))
            yield from ((443 if len(scheme) == 5 else 80, why) for scheme in url.findall(text))
        for name, value in env.items():
            port = env.get(re.sub("(HOST(NAME)?|SERVER|ADDR(ESS)?)$", "PORT", name), "")
            if value.lower() in names and re.fullmatch("[0-9]{1,5}", port):
                yield int(port), why
    check = " ".join(job.fields.get("health", {}).get("command", ()))
    for number in re.findall(r"(?:localhost|127\.0\.0\.1):([0-9]{2,5})\b", check):
        yield int(number), "its health check uses it"
    image = re.sub(r"(:[^/]*)?(@.*)?$", "", job.service["image"].text() or job.fields["image"])
    for pattern, number in _USUAL_PORTS.items():
        if re.search(rf"(^|/)({pattern})(/server|-stack|-server|-stack-server)?$", image):
            yield number, f"that is the usual port of {image}"


def _settings(job: Job) -> list[str]:
    """The texts in which a service may name another's address."""
    fields = job.fields
    processes = [fields, fields.get("health", {}), *fields.get("init", ())]
    processes += fields.get("sidecars", ())
    commands = [" ".join(each.get("command", []) + each.get("args", [])) for each in processes]
    values = [value for each in processes for value in each.get("env", {}).values()]
    files = [file["text"] for file in fields.get("files", {}).values()]
    return [*commands, *values, *files]
