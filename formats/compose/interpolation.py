"""Replaces `$NAME` and `${NAME}` in all the forms that Compose has."""

import re
from collections.abc import Callable, Mapping

from ...schemas.mistakes import quoted

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_DOLLAR = re.compile(rf"\$(?:(\$)|({_NAME})|\{{({_NAME})(\}}|:?[-+?])|(\{{))")
_MAX_NESTING = 32
_MAX_LENGTH = 2**20


def interpolate(
    text: str, variables: Mapping[str, str], on_unset: Callable[[str], None], depth: int = 0
) -> str:
    """Raises ValueError. `on_unset` gets each variable that has no value and so is empty."""
    if depth > _MAX_NESTING:
        raise ValueError(f"its variables are nested deeper than {_MAX_NESTING} levels")
    result, position = "", 0
    while use := _DOLLAR.search(text, position):
        result += text[position : use.start()]
        position = use.end()
        escape, plain, braced, operator, malformed = use.groups()
        if malformed:
            raise ValueError(_malformed(text[use.start() :]))
        name = plain or braced
        if escape:
            result += "$"
        elif plain or operator == "}":
            if name not in variables:
                on_unset(name)
            result += variables.get(name, "")
        else:
            end = _closing_brace(text, use)
            word, position = text[position:end], end + 1
            has_value = bool(variables.get(name)) if operator[0] == ":" else name in variables
            # `+` takes its word if the variable has a value. `-` and `?` take it otherwise.
            if has_value != (operator[-1] == "+"):
                result += variables.get(name, "")
            elif operator[-1] == "?":
                why = interpolate(word, variables, on_unset, depth + 1) or "it is required"
                raise ValueError(f"set the variable {name}, in the environment or in .env: {why}")
            else:
                result += interpolate(word, variables, on_unset, depth + 1)
        if len(result) > _MAX_LENGTH:
            raise ValueError("with its variables replaced, it is longer than 1 MiB")
    return result + text[position:]


def _closing_brace(text: str, use: re.Match[str]) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, use.end()):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    if "}" not in text[use.end() :]:
        raise ValueError(_malformed(text[use.start() :]))
    return text.rindex("}")


def _malformed(rest: str) -> str:
    return (
        f"{quoted(rest[:40])} is not a variable: write ${{NAME}} or ${{NAME:-DEFAULT}}, "
        "or $$ for a dollar sign"
    )
