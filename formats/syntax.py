"""Parses YAML or JSON into one stream of events. Every scalar stays the text that was typed."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from ..schemas.mistakes import quoted
from .encoding import decode
from .problems import Problems

MAX_DEPTH = 32
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"

# Kind, line, text (a scalar's, or an alias's name) and anchor. `bare` is a scalar without quotes.
# A `tag` comes before the value that it marks.
Kind = Literal["map", "list", "end", "bare", "quoted", "null", "alias", "tag"]
Event = tuple[Kind, int, str, str | None]

_JSON_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[\]{}\n]|[^\s,:\[\]{}"]+')
_JSON_KINDS: dict[str, Kind] = {"{": "map", "[": "list", "}": "end", "]": "end", "null": "null"}
_BLANKS = re.compile(r"[ \t\n]*")

_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_ODD_SPACES = "\u00a0\u2007\u200b\u202f\u3000\ufeff"
_USE_STRAIGHT_QUOTES = "there are curly quotes, as a word processor writes them: use \" or '"
_USE_PLAIN_SPACES = "there is a no-break or invisible space: use an ordinary one"
_USE_QUOTES = 'put text that starts with a symbol, or holds ": " or braces, in quotes'
_REMOVE_FENCE = "remove the Markdown fence around the document"
_HINTS = (
    (r"^ *\t", "indent with spaces, not tabs"),
    (f"[{_CURLY_QUOTES}]", _USE_STRAIGHT_QUOTES),
    (f"[{_ODD_SPACES}]", _USE_PLAIN_SPACES),
    (r"^```", _REMOVE_FENCE),
    (r"^(<{7}|>{7})", "a merge conflict is left in the file"),
    (r'"[^"]*\\[^"\\nt]', "inside double quotes write \\\\ for a backslash, or use single quotes"),
    (r"\$\{|\{\{|[ \[,][*&@`%:]|^[^{\[]*: [^{\[]*: ", _USE_QUOTES),
)
_HARMLESS_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")
}


def read_events(data: bytes, problems: Problems, tags: Collection[str]) -> Iterator[Event]:
    """`tags` are the YAML tags that this kind of file may use."""
    text, damaged = decode(data, problems.filename)
    events = _json_events(text) if _is_json(text, problems) else _yaml_events(text, problems, tags)
    return _refusing_damage(events, problems) if damaged else events


def _refusing_damage(events: Iterator[Event], problems: Problems) -> Iterator[Event]:
    """Refuses values that are not UTF-8. Such bytes are harmless in a comment."""
    for event in events:
        if "\ufffd" in event[2]:
            problems.add(event[1], f"{quoted(event[2])} is not UTF-8: save the file as UTF-8")
        yield event


def _is_json(text: str, problems: Problems) -> bool:
    """True for one JSON value or several in a row."""
    must_be = problems.filename.lower().endswith(".json") and not re.search("(?m)^---", text)
    if not must_be and not re.match(r"\s*[\[{]", text):
        return False
    checker = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)
    position = 0
    try:
        while (position := _skip_blanks(text, position)) < len(text):
            position = checker.raw_decode(text, position)[1]
    except RecursionError:
        # Nested too deeply. The YAML parser will report that, with its line number.
        return False
    except json.JSONDecodeError as error:
        if must_be:
            cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
            problems.stop(error.lineno, f"not valid JSON: {cause}{_json_hint(text, error.pos)}")
        return False
    return True


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    return blanks.end() if blanks else position


def _json_hint(text: str, position: int) -> str:
    found = text[position : position + 1]
    if found in ("}", "]") and text[:position].rstrip().endswith(","):
        return "; remove the comma after the last item"
    if found in ("/", "#"):
        return "; JSON has no comments"
    if found == "`":
        return f"; {_REMOVE_FENCE}"
    return f"; {_USE_STRAIGHT_QUOTES}" if found and found in _CURLY_QUOTES else ""


def _json_events(text: str) -> Iterator[Event]:
    """The text is known to be valid JSON, so commas and colons can be skipped."""
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token[0] == '"':
            yield "quoted", line, json.loads(token) if "\\" in token else token[1:-1], None
        elif token == "\n":
            line += 1
        else:
            yield _JSON_KINDS.get(token, "bare"), line, token, None


def _yaml_events(text: str, problems: Problems, tags: Collection[str]) -> Iterator[Event]:
    import yaml

    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            line = event.start_mark.line + 1 if event.start_mark else 1
            tag = getattr(event, "tag", None)
            if tag is not None and tag in tags:
                yield "tag", line, tag, None
            elif tag is not None and tag not in _HARMLESS_TAGS:
                problems.add(line, f"{quoted(tag)} reads as a YAML tag: put the value in quotes")
            if isinstance(event, yaml.ScalarEvent):
                bare = not event.style and tag is None
                if bare and (cause := _likely_mistake(event.value, event.anchor)):
                    problems.add(line, cause)
                yield "bare" if bare else "quoted", line, event.value, event.anchor
            elif isinstance(event, yaml.AliasEvent):
                yield "alias", line, event.anchor or "", None
            elif isinstance(event, yaml.CollectionStartEvent):
                is_map = isinstance(event, yaml.MappingStartEvent)
                yield "map" if is_map else "list", line, "", event.anchor
            elif isinstance(event, yaml.CollectionEndEvent):
                yield "end", line, "", None
    except yaml.MarkedYAMLError as error:
        problems.stop(*_explain(error, text))
    except yaml.reader.ReaderError as error:
        character = chr(error.character) if isinstance(error.character, int) else ""
        line = text.count("\n", 0, max(text.find(character), 0)) + 1
        problems.stop(line, f"the control character {character!r} is not allowed in YAML")


def _likely_mistake(text: str, anchor: str | None) -> str | None:
    """Describes a scalar that is valid YAML but almost certainly a mistake, or returns None."""
    if not text:
        return f"&{anchor} reads as a YAML anchor: put the value in quotes" if anchor else None
    if text.isascii():
        return None
    if text[0] in _CURLY_QUOTES:
        return f"{quoted(text)}: {_USE_STRAIGHT_QUOTES}"
    if text[0] in _ODD_SPACES or text[-1] in _ODD_SPACES or ":\u00a0" in text:
        return f"{quoted(text)}: {_USE_PLAIN_SPACES}"
    return None


def _explain(error: Any, text: str) -> tuple[int, str]:
    lines = text.rstrip("\n").split("\n")
    noticed = min(error.problem_mark.line, len(lines) - 1)
    began = min(error.context_mark.line, noticed) if error.context_mark else noticed
    context = error.context or ""
    # An unclosed quote or bracket, or a missing colon, is noticed only on a later line.
    at = began if re.search("quoted|flow [sm]|simple key", context) else noticed
    if "nesting depth" in error.problem:
        return at + 1, TOO_DEEP
    suspects = [lines[number][:2000] for number in (noticed, at)]
    if ":\u00a0" in lines[at - 1] and at:
        return at, _USE_PLAIN_SPACES
    hints = (hint for pattern, hint in _HINTS if any(re.search(pattern, s) for s in suspects))
    hint = next(hints, "check the indentation, and that quotes and brackets are closed")
    later = f" on line {noticed + 1}" if at != noticed else ""
    return at + 1, f"not valid YAML: {error.problem}{later}; {hint}"
