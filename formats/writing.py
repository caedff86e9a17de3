"""Writes documents as YAML that is pleasant to read, and reads back exactly."""

from collections.abc import Iterable
from typing import Any

import yaml

_MAX_FLOW_LENGTH = 72


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_data(self, data: Any) -> Any:
        """Puts a short list or mapping of plain values on one line."""
        node = super().represent_data(data)
        if isinstance(data, dict | list) and isinstance(node, yaml.CollectionNode):
            values = data.values() if isinstance(data, dict) else data
            is_flat = not any(isinstance(each, dict | list) or "\n" in str(each) for each in values)
            node.flow_style = is_flat and len(str(data)) <= _MAX_FLOW_LENGTH and "kind" not in data
        return node

    def choose_scalar_style(self) -> Any:
        """PyYAML would put a whole file on one line because of a tab or a trailing space."""
        assert isinstance(self.event, yaml.ScalarEvent)
        text = self.event.value
        is_plain_text = text.replace("\n", "").replace("\t", "").isprintable()
        # A parser takes a tab at the very start for indentation.
        starts_well = text.strip() and not text.lstrip("\n").startswith("\t")
        if "\n" in text and is_plain_text and starts_well and not self.simple_key_context:
            return "|"
        return super().choose_scalar_style() if text.isascii() and "\n" not in text else '"'


def as_yaml(documents: Iterable[Any]) -> str:
    return yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30
    )
