"""What a task's placeholders and templates refer to, found without rendering anything."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from .mistakes import quoted, suggest
from .reloading import reload_commands
from .units import NAME_PATTERN

if TYPE_CHECKING:
    from jinja2 import nodes

    from .controller import Controller
    from .task import TaskSpec

_NAME = NAME_PATTERN.pattern

# Its one group is the dotted path between the braces, such as `jobs.db.ports.pg`.
PLACEHOLDER = re.compile(
    rf"\$\{{(task\.index|host\.name|host\.address|ports\.{_NAME}|volumes\.{_NAME}"
    rf"|scratch\.{_NAME}|jobs\.{_NAME}\.address|jobs\.{_NAME}\.ports\.{_NAME})\}}"
)

# The keys that lead from a variable to a value: ("jobs", "db", "address"). In a template, a path
# ends at the first key that is not a constant.
Path = tuple[str, ...]


@dataclass(frozen=True)
class References:
    # Jobs named by a placeholder or a template. A job that names itself is among them.
    jobs: frozenset[str] = frozenset()
    # Pairs of job and port name.
    ports: frozenset[tuple[str, str]] = frozenset()
    # Jobs whose `tasks` a template uses, or which it uses as a whole.
    listed_jobs: frozenset[str] = frozenset()
    # Whether a template uses `tasks`, the list of the job's own tasks.
    lists_tasks: bool = False
    # Whether a placeholder or a template may use its host's address.
    own_address: bool = False
    # Jobs whose `healthy` a template uses, and those of them of which it uses nothing else.
    watched_jobs: frozenset[str] = frozenset()
    only_watched: frozenset[str] = frozenset()

    @property
    def placed_jobs(self) -> frozenset[str]:
        """The jobs that must have a task. A list of healthy tasks may be empty."""
        return self.jobs - self.only_watched


def references(spec: "TaskSpec", causing: Literal["restart", "reload"] | None = None) -> References:
    """Everything outside a task that its commands, environment and templates depend on.

    With `causing`, only those whose change has that effect.
    """
    texts = {
        "restart": list(_placeholder_texts(spec)),
        "reload": [word for _, words in reload_commands(spec) for word in words],
    }
    found = {key: [p for text in texts[key] for p in placeholder_paths(text)] for key in texts}
    for file in spec.files.values():
        if file.template:
            effect = "restart" if file.on_change == "restart" else "reload"
            found[effect] += template_paths(file.text)
    paths = found[causing] if causing else found["restart"] + found["reload"]
    to_jobs = [path[1:] for path in paths if path[0] == "jobs"]
    watched = frozenset(path[0] for path in to_jobs if path[1:2] == ("healthy",))
    return References(
        jobs=frozenset(path[0] for path in to_jobs),
        ports=frozenset((p[0], p[2]) for p in to_jobs if len(p) > 2 and p[1] == "ports"),
        listed_jobs=frozenset(p[0] for p in to_jobs if len(p) == 1 or p[1] == "tasks"),
        lists_tasks=any(path[0] == "tasks" for path in paths),
        own_address=any(path[:2] in (("host",), ("host", "address")) for path in paths),
        watched_jobs=watched,
        only_watched=watched - {path[0] for path in to_jobs if path[1:2] != ("healthy",)},
    )


def placeholder_paths(text: str) -> list[Path]:
    return [tuple(path.split(".")) for path in PLACEHOLDER.findall(text)]


def _placeholder_texts(spec: "TaskSpec") -> Iterator[str]:
    yield from spec.command
    yield from spec.args
    yield from spec.env.values()
    yield spec.hostname or ""
    for part in spec.parts.values():
        yield from (*part.command, *part.args, *part.env.values())
    for check in spec.checks.values():
        yield from check.command or ()
    if controller := getattr(spec, "controller", None):
        for words in controller_commands(controller).values():
            yield from words


def controller_commands(controller: "Controller") -> dict[Path, list[str]]:
    """The commands that a built-in controller runs inside a task, by the fields that hold them."""
    commands: dict[Path, list[str] | None] = {
        ("command",): controller.command,
        ("drain", "command"): controller.drain.command if controller.drain else None,
        ("reconfig",): controller.reconfig,
    }
    return {field: words for field, words in commands.items() if words}


@lru_cache(maxsize=128)
def template_paths(text: str) -> tuple[Path, ...]:
    """Returns every variable that a template reads. Raises ValueError for a bad template."""
    from jinja2 import Environment, TemplateSyntaxError, nodes

    environment = Environment()
    try:
        tree = environment.parse(text)
    except TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the template: {error.message}") from None
    except (RecursionError, ValueError):
        raise ValueError("the template is nested too deeply or has too long a number") from None

    paths: list[Path] = []
    pending: list[nodes.Node] = [tree]
    while pending:
        node = pending.pop()
        where = f"line {node.lineno} of the template"
        if isinstance(node, nodes.Include | nodes.Extends | nodes.Import | nodes.FromImport):
            raise ValueError(f"{where}: a template cannot load another file")
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            # In `ports.items()`, `items` is a method and not a port.
            pending += [node.node.node, *node.iter_child_nodes(exclude=("node",))]
            continue
        if isinstance(node, nodes.Sub) and _is_cut_at_hyphen(node):
            raise ValueError(f'{where}: write a name that has a hyphen as in jobs["my-db"]')
        if isinstance(node, nodes.Filter) and node.name not in environment.filters:
            advice = suggest(node.name, environment.filters)
            raise ValueError(f"{where}: {quoted(node.name)} is not a filter: {advice}")
        base, keys = _split_keys(node)
        if not isinstance(base, nodes.Name):
            pending += [base] if keys else node.iter_child_nodes()
            continue
        path = (base.name, *keys)
        if path == ("jobs",):
            raise ValueError(
                f'{where}: name the job, as in jobs.db or jobs["my-db"]; '
                "`jobs` cannot be listed, assigned or indexed by a variable"
            )
        if base.ctx == "load":
            paths.append(path)
    return tuple(paths)


def template_names(text: str) -> set[str]:
    """The names that a valid template defines for itself, and those that Jinja provides."""
    from jinja2 import Environment, nodes

    environment = Environment()
    tree = environment.parse(text)
    names = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    names |= {node.name for node in tree.find_all(nodes.Macro)}
    names |= {node.name for node in tree.find_all(nodes.NSRef)}
    return names | {*environment.globals, "loop", "caller", "varargs", "kwargs", "self"}


def _is_cut_at_hyphen(subtraction: "nodes.Sub") -> bool:
    """Jinja reads `jobs.my-db` as `jobs.my - db`, and the task would wait for a job `my`."""
    base, keys = _split_keys(subtraction.left)
    return len(keys) == 1 and getattr(base, "name", None) in ("jobs", "volumes")


def _split_keys(node: "nodes.Node") -> tuple["nodes.Node", Path]:
    """Splits `a.b["c"]` into the expression `a` and the constant keys after it."""
    from jinja2 import nodes

    keys: list[str] = []
    while True:
        if isinstance(node, nodes.Getattr):
            keys.append(node.attr)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
            keys.append(str(node.arg.value))
        else:
            return node, tuple(reversed(keys))
        node = node.node
