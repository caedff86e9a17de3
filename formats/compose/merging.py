"""Merges one Compose definition over another, as `extends` and override files do."""

from dataclasses import replace

from .nodes import Node

TAGS = ("!reset", "!override")
# These lists are one value. Other lists are joined.
_REPLACED = ("command", "entrypoint", "test")
_PAIRS = ("environment", "labels", "annotations", "sysctls")
_NAMES = ("depends_on", "networks")
_LISTS = ("env_file", "label_file", "tmpfs", "dns", "dns_search")


def in_long_form(document: Node) -> Node:
    """Where a service's key may be a list or a mapping, makes it a mapping, so that both merge."""
    for service in document["services"].entries().values():
        steps = service["pre_start"].items()
        pairs = [*(service[key] for key in _PAIRS), *(step["environment"] for step in steps)]
        for node in [*pairs, service["deploy"]["labels"]]:
            if isinstance(node.value, list):
                node.value = dict(map(_pair, node.value))
        for node in (service[key] for key in _NAMES):
            if isinstance(node.value, list):
                node.value = {each.text(): replace(each, value=None) for each in node.value}
        for node in [*(service[key] for key in _LISTS), *(step["env_file"] for step in steps)]:
            if isinstance(node.value, str):
                node.value = [replace(node, tag="")]
    return document


def _pair(item: Node) -> tuple[str, Node]:
    if isinstance(item.value, dict):
        item.fail("write it as NAME=VALUE, in quotes if the value has a colon before a space")
    name, equals, value = item.text().partition("=")
    return name, replace(item, value=value if equals else None)


def merge(base: Node, over: Node, path: tuple[str, ...] = (), *, keep_line: bool = True) -> Node:
    """Changes neither argument. The result keeps the tags, for a merge that follows."""
    if over.tag or base.tag == "!reset":
        return over
    if isinstance(base.value, dict) and isinstance(over.value, dict):
        entries = dict(base.value)
        for name, each in over.value.items():
            entries[name] = merge(entries[name], each, (*path, name)) if name in entries else each
        return replace(base if keep_line else over, value=entries)
    in_pairs = len(path) > 1 and path[-2] in _PAIRS
    if path and path[-1] in _REPLACED and not isinstance(base.value, dict):
        return over
    if isinstance(base.value, list) and isinstance(over.value, list):
        texts = {each.value for each in over.value if isinstance(each.value, str)}
        kept = [n for n in base.value if not (isinstance(n.value, str) and n.value in texts)]
        return replace(base, value=kept + over.value)
    return base if over.value is None and not in_pairs else over


def without_tags(node: Node) -> Node:
    value = node.value
    if isinstance(value, dict):
        value = {key: without_tags(each) for key, each in value.items() if each.tag != "!reset"}
    elif isinstance(value, list):
        value = [without_tags(each) for each in value if each.tag != "!reset"]
    return replace(node, value=value, tag="")
