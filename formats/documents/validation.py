"""Validates plain data against a model, and explains each mistake in the user's terms."""

import re
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import ValidationError

from ...schemas.base import Spec
from ...schemas.mistakes import MAX_MISTAKES, Location, Mistake, Mistakes, closest, quoted, suggest
from ...schemas.task import File
from ..problems import cause_of
from ..trees import Blank, JsonNull

_Model = TypeVar("_Model", bound=Spec)

# What users of other cluster managers call our fields.
_SYNONYMS = {
    "replicas": "count",
    "instances": "count",
    "cmd": "command",
    "entrypoint": "command",
    "environment": "env",
    "namespace": "entitlement",
    "healthcheck": "health",
    "cron": "schedule",
    "cores": "cpu",
    "mem": "memory",
    "ram": "memory",
    "content": "text",
    "workingdir": "workdir",
    "livenessprobe": "liveness",
    "networkmode": "network",
    "dependson": "after",
}


def validate(value: object, model: type[_Model]) -> _Model:
    """Raises Mistakes."""
    cleaner = _Cleaner()
    cleaned = cleaner.clean(value, model, ())
    found = cleaner.mistakes
    try:
        spec = model.model_validate(cleaned)
    except ValidationError as error:
        # A misspelt key also causes errors about missing fields and broken rules. Leave those out.
        reported = {location[:-1] for location, _ in found}
        for details in error.errors(include_url=False)[: MAX_MISTAKES + 1]:
            location = tuple(key for key in details["loc"] if key != "[key]")
            inner = details.get("ctx", {}).get("error")
            if details["type"] == "missing" and location[:-1] in reported:
                continue
            if any(parent[: len(location)] == location for parent in reported):
                continue
            if isinstance(inner, Mistakes):
                found += [((*location, *at), cause) for at, cause in inner.found]
            else:
                found.append((location, cause_of(details)))
        raise Mistakes(found) from None
    if found:
        raise Mistakes(found)
    return spec


class _Cleaner:
    """Walks the data and its model together, to find unknown keys and interpret nulls."""

    def __init__(self) -> None:
        self.mistakes: list[Mistake] = []

    def clean(self, value: Any, annotation: Any, location: Location) -> Any:
        forms = _forms(annotation)
        if isinstance(value, dict):
            if models := _models(forms):
                model = max(models, key=lambda model: len(model.model_fields.keys() & value))
                return self._fields(value, model, location)
            if form := next((form for form in forms if get_origin(form) is dict), None):
                inner = get_args(form)[1]
                return {k: self.clean(v, inner, (*location, str(k))) for k, v in value.items()}
        if isinstance(value, list) and (
            form := next((form for form in forms if get_origin(form) is list), None)
        ):
            return [self.clean(v, get_args(form)[0], (*location, i)) for i, v in enumerate(value)]
        if isinstance(value, bool) and bool not in forms:
            # Otherwise a number field would read true as 1.
            return "true" if value else "false"
        return str(value) if isinstance(value, Blank) else value

    def _fields(self, value: dict[Any, Any], model: type[Spec], at: Location) -> dict[str, Any]:
        cleaned = {}
        for key, item in value.items():
            location = (*at, str(key))
            field = model.model_fields.get(key)
            if field is None:
                if len(self.mistakes) <= MAX_MISTAKES:
                    self.mistakes.append((location, _unknown(str(key), model)))
                continue
            if item is None or isinstance(item, Blank):
                forms = _forms(field.annotation)
                if NoneType in forms or field.default_factory is not None:
                    continue
                # An empty `count:` is probably an unset variable, so do not use the default.
                if not item or isinstance(item, JsonNull) or forms != (str,):
                    advice = "give it one" + ("" if field.is_required() else ", or leave it out")
                    self.mistakes.append((location, f"has no value: {advice}"))
                    continue
            cleaned[key] = self.clean(item, field.annotation, location)
        return cleaned


def _forms(annotation: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, without their validators."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _forms(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return tuple(form for member in get_args(annotation) for form in _forms(member))
    return (annotation,)


def _models(forms: tuple[Any, ...]) -> list[type[Spec]]:
    classes = (form for form in forms if get_origin(form) is None and isinstance(form, type))
    return [form for form in classes if issubclass(form, Spec)]


@cache
def _sections(model: type[Spec]) -> dict[str, list[str]]:
    """Maps each field of a nested section to the sections that have it."""
    sections: dict[str, list[str]] = {}
    for section, field in model.model_fields.items():
        for inner in _models(_forms(field.annotation)):
            for name in inner.model_fields:
                sections.setdefault(name, []).append(section)
    return sections


def _unknown(key: str, model: type[Spec]) -> str:
    fields = model.model_fields
    plain = re.sub("[^a-z]", "", key[:80].lower())
    if model is File and closest(key, ["source"]):
        if key == "source":
            return "only `tw` reads a source: send the file's content as text"
        return "is not a field: did you mean source?"
    if re.match(r"\w+[:=]\S", key):
        return f"is not a field: put a colon and a space after the key in {quoted(key)}"
    if _SYNONYMS.get(plain) in fields:
        return f"is not a field: did you mean {_SYNONYMS[plain]}?"
    if key in _sections(model) and not closest(key, fields, cutoff=0.85):
        return f"is not a field here: it belongs under {' or '.join(_sections(model)[key])}"
    return f"is not a field: {suggest(key, fields)}"
