"""What a service runs: its command, environment, privileges and health check."""

import os
import re

from ...schemas.mistakes import quoted
from ...schemas.units import format_bytes, format_duration
from .job import Job
from .loading import read_variables
from .nodes import Node, Notes

_LOOKS_SECRET = re.compile("(PASSWORD|PASSWD|_PASS|_PW|SECRET|TOKEN|_KEY)$", re.IGNORECASE)
_PART = r"""(?s:'[^']*'|"(?:\\.|[^"\\])*+"|`[^`]*`|\$\([^)]*\)|\\.|[^ \t\n'"\\;&|<>])"""
_WORD = re.compile(rf"({_PART}++)[ \t\n]*")
_ESCAPES = {"n": "\n", "t": "\t"}
# Docker's defaults, which its health commands are written for.
_HEALTH_TIMEOUT = 30.0
_HEALTH_RETRIES = 3
_MAX_RETRIES = 100


def add_process(job: Job) -> None:
    service = job.service
    add_command(job)
    add_environment(job)
    job.copy(("user",), service["user"])
    job.copy(("workdir",), service["working_dir"])
    job.copy(("stop", "signal"), service["stop_signal"])
    if grace := service["stop_grace_period"]:
        job.set(("stop", "timeout"), format_duration(grace.seconds()), grace)
    if service["read_only"].flag():
        job.set(("read_only",), True, service["read_only"])
    for change in ("add", "drop"):
        listed = service[f"cap_{change}"]
        if names := [each.text().upper().removeprefix("CAP_") for each in listed.items()]:
            job.set(("capabilities", change), list(dict.fromkeys(names)), listed)
    if "add" in job.fields.get("capabilities", {}):
        job.notes.add(service["cap_add"], "only an admin may apply a job that adds a capability")
    _add_logs(job)
    _add_labels(job)


def words_of(node: Node, notes: Notes) -> list[str]:
    """Splits a command as Compose does, which is not quite as a shell does."""
    if not isinstance(node.value, str):
        return [each.text() for each in node.items()]
    words, rest = [], node.text().strip()
    while word := _WORD.match(rest):
        words.append(re.sub(_PART, _unquoted, word[1]))
        rest = rest[word.end() :]
    if rest[:1] in tuple(";&|<>"):
        advice = "Compose runs no shell, and ignores it too: to run it, use [sh, -c, COMMAND]"
        notes.add(node, f"{quoted(rest)} is not carried over: {advice}")
    elif rest:
        node.fail(f"cannot be split into words: close the quote in {quoted(rest)}")
    return words


def _unquoted(part: re.Match[str]) -> str:
    if part[0][0] == "'":
        return part[0][1:-1]
    text = part[0][1:-1] if part[0][0] == '"' else part[0]
    return re.sub(r"(?s)\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text)


def add_command(job: Job) -> None:
    entrypoint, command = job.service["entrypoint"], job.service["command"]
    program, arguments = words_of(entrypoint, job.notes), words_of(command, job.notes)
    if program:
        job.set(("command",), program, entrypoint)
    # An empty entrypoint removes the image's, so the command's first word is the program.
    cleared = bool(entrypoint) and not any(program)
    if cleared:
        job.fields.pop("command", None)
    if arguments:
        job.set(("command" if cleared else "args",), arguments, command)
    elif cleared:
        job.notes.drop(entrypoint, "to replace the image's entrypoint, set command to the program")
    elif command and not program:
        job.notes.drop(command, "to leave out the image's arguments, set command to its entrypoint")


def add_environment(job: Job) -> None:
    written = job.service["environment"].entries()
    own = {name: node.text() for name, node in written.items() if node}
    _add_pairs_from_files(job, "env", job.service["env_file"], own)
    for name, node in written.items():
        if node or name in node.origin.variables:
            job.set(("env", name), node.text() if node else node.origin.variables[name], node)
            node.read = True
        else:
            job.fields.get("env", {}).pop(name, None)
            job.notes.drop(node, f"it has no value, and {name} is not set here: add it to env")
    env = job.fields.get("env", {})
    if names := [name for name, value in env.items() if value and _LOOKS_SECRET.search(name)]:
        advice = "anyone who can read the job sees its env: move them to secrets"
        job.notes.add(job.service, f"has credentials in {', '.join(names)}, and {advice}")


def _add_pairs_from_files(job: Job, field: str, files: Node, own: dict[str, str]) -> None:
    found: dict[str, str] = {}
    for entry in files.items():
        is_short = isinstance(entry.value, str)
        path = (entry if is_short else entry["path"]).path()
        required = is_short or entry["required"].flag(default=True)
        raw = not is_short and entry["format"].text() == "raw"
        if os.path.isfile(path):
            read_variables(path, found, {**own, **entry.origin.variables}, job.notes, raw=raw)
        elif required:
            job.notes.drop(entry, f"there is no file {path}: create it, and import again")
    for name, value in found.items():
        job.set((field, name), value, files)


def _add_labels(job: Job) -> None:
    _add_pairs_from_files(job, "labels", job.service["label_file"], {})
    for labels in (job.service["labels"], job.service["deploy"]["labels"]):
        for name, node in labels.entries().items():
            job.set(("labels", name), node.text(), node)
    if any(name.startswith("traefik.") for name in job.fields.get("labels", {})):
        advice = "Traefik does not read a job's labels: give it the job's endpoints instead"
        job.notes.add(job.service["labels"], advice)


def _add_logs(job: Job) -> None:
    logging = job.service["logging"]
    if logging["driver"].text("local") not in ("local", "json-file"):
        job.notes.drop(logging, "output is kept in files on the host: read it with `tw logs`")
        return
    options = logging["options"]
    if size := options["max-size"].size():
        job.set(("logs", "max_size"), format_bytes(size), options["max-size"])
    if files := options["max-file"].integer():
        job.set(("logs", "max_files"), files, options["max-file"])


def add_health(job: Job) -> None:
    check = job.service["healthcheck"]
    test = check["test"]
    is_text = isinstance(test.value, str)
    words = ["CMD-SHELL", test.text()] if is_text else words_of(test, job.notes)
    if not check or check["disable"].flag() or words[:1] == ["NONE"]:
        check.read = True
        return
    if not words:
        job.notes.drop(check, "an image's HEALTHCHECK is not used: write its command under health")
        return
    if words[0] not in ("CMD", "CMD-SHELL"):
        test.fail("must start with CMD, CMD-SHELL or NONE")
    command = words[1:] if words[0] == "CMD" else ["/bin/sh", "-c", *words[1:]]
    job.set(("health",), {"command": command}, test)
    durations = {"interval": "interval", "timeout": "timeout", "grace": "start_period"}
    for field, key in durations.items():
        if seconds := check[key].seconds() or (_HEALTH_TIMEOUT if key == "timeout" else 0):
            job.set(("health", field), format_duration(seconds), check[key])
    failures = check["retries"].integer() or _HEALTH_RETRIES
    if failures > _MAX_RETRIES:
        job.notes.add(check["retries"], f"is lowered to {_MAX_RETRIES}: raise health.grace instead")
    job.set(("health", "failures"), min(failures, _MAX_RETRIES), check["retries"])
