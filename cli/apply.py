"""`tw validate`, `tw plan` and `tw apply`."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..schemas.errors import BadInput, Refusal
from .common import Detach, Json, Timeout, client, input_name, read_input
from .kinds import KINDS, Applied
from .output import note, plural, print_json, print_json_list, say
from .progress import exit_unless, follow

if TYPE_CHECKING:
    from ..formats.documents import Document
    from ..schemas.plan import Plan

Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="YAML or JSON; - is standard input.")
]
_PARALLEL_REQUESTS = 8
_MAX_VALUE_LENGTH = 200
_MAX_INDEXES_SHOWN = 12


def _read(paths: Sequence[str]) -> list["Document"]:
    from ..formats.documents import MAX_FILE_BYTES, read_documents

    documents: list[Document] = []
    sources: dict[tuple[str, str], str] = {}
    problems = []
    for path in dict.fromkeys(paths):
        try:
            found = read_documents(read_input(path, MAX_FILE_BYTES), input_name(path))
        except BadInput as error:
            problems.append(str(error))
            continue
        for each in found:
            if (first := sources.setdefault((each.kind, each.name), path)) != path:
                problems.append(f"{path}: the {each.kind} {each.name} is also in {first}")
        documents += found
    if problems:
        raise BadInput("\n".join(problems))
    return documents


def validate(files: Files, as_json: Json = False) -> None:
    """Check files, without a server.

    Example: tw validate web.yaml
    """
    documents = _read(files)
    if as_json:
        print_json_list({"kind": each.kind, "name": each.name} for each in documents)
        return
    for each in documents:
        say(f"{each.kind} {each.name}: valid")


def plan(files: Files, as_json: Json = False) -> None:
    """Show what `tw apply` would do, and whether it fits.

    Example: tw plan web.yaml
    """
    documents = _read(files)
    plans = client().documents.plan(documents)
    if as_json:
        print_json(plans)
        return
    written = {(str(each.kind), each.name): each.model_fields_set for each in documents}
    for each in plans:
        if each.action == "create":
            # Show only the fields that the file sets, not every default.
            fields = written[each.kind, each.name] - {"kind", "name"}
            each.changes = [change for change in each.changes if change.path in fields]
        for line in _describe(each):
            say(line)
    if len(plans) == 1 and plans[0].action != "none" and hasattr(plans[0], "revision"):
        say(f"To apply it only if nobody changes it first: --if-revision {plans[0].revision}")


def _describe(plan: "Plan") -> Iterator[str]:
    from ..schemas.plan import JobPlan

    yield f"{plan.kind} {plan.name}: {'no change' if plan.action == 'none' else plan.action}"
    for change in plan.changes:
        if change.before is None:
            yield f"  + {change.path}: {_value(change.after)}"
        elif change.after is None:
            yield f"  - {change.path}: {_value(change.before)}"
        else:
            yield f"  ~ {change.path}: {_value(change.before)} -> {_value(change.after)}"
    if isinstance(plan, JobPlan) and plan.action != "none":
        effects = {"start": plan.start, "restart": plan.restart, "move": plan.move}
        for verb, indexes in (effects | {"stop": plan.stop}).items():
            if indexes:
                more = ", ..." if len(indexes) > _MAX_INDEXES_SHOWN else ""
                listed = ", ".join(map(str, indexes[:_MAX_INDEXES_SHOWN])) + more
                yield f"  would {verb} {plural(len(indexes), 'task')}: {listed}"
        if plan.action == "update" and not (plan.restart or plan.move):
            yield "  no task restarts"
        yield "  it fits" if plan.fits else f"  it does not fit: {plan.reason}"
    yield from (f"  {each}" for each in plan.notes)


def _value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}... (see --json)"


def apply(
    files: Files,
    detach: Detach = False,
    if_revision: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Apply only if the job is still at this revision (from `tw plan`; 0 if new).",
        ),
    ] = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Create or update what the files describe, and wait until it is rolled out.

    Everything is checked before anything is changed. An unchanged file does nothing.

    Example: tw apply web.yaml
    """
    from ..formats.documents import in_apply_order

    documents = in_apply_order(_read(files), KINDS)
    _check(documents, if_revision)
    applied: list[tuple[Document, Applied]] = []
    for document, outcome in _submit(documents, if_revision):
        (note if as_json else say)(f"{document.kind} {document.name}: {outcome.text}")
        applied.append((document, outcome))
    watched = [] if detach else [outcome.watched for _, outcome in applied if outcome.watched]
    succeeded = not watched or follow(watched, as_json=as_json, timeout=timeout)
    if as_json:
        print_json([_result(document, outcome) for document, outcome in applied])
    exit_unless(succeeded)


def _check(documents: Sequence["Document"], if_revision: int | None) -> None:
    jobs = [each for each in documents if each.kind == "job"]
    if if_revision is not None and len(jobs) != 1:
        raise BadInput(f"--if-revision needs exactly one job, not {len(jobs)}")
    # A single document needs no separate check, because applying it is atomic.
    if len(documents) > 1:
        revisions = {} if if_revision is None else {jobs[0].name: if_revision}
        client().documents.check(documents, if_revisions=revisions)


def _submit(
    documents: Sequence["Document"], if_revision: int | None
) -> Iterator[tuple["Document", Applied]]:
    """Submits the documents and yields each accepted one, even if another is refused."""
    from concurrent.futures import ThreadPoolExecutor

    client()
    for name, kind in KINDS.items():
        batch = [each for each in documents if each.kind == name]
        if not kind.concurrent:
            yield from ((each, kind.submit(each, if_revision)) for each in batch)
            continue
        pool, refusals = ThreadPoolExecutor(_PARALLEL_REQUESTS), []
        try:
            futures = [pool.submit(kind.submit, each, if_revision) for each in batch]
            for document, future in zip(batch, futures, strict=True):
                try:
                    yield document, future.result()
                except Refusal as refusal:
                    refusals.append((document, refusal))
        finally:
            pool.shutdown(cancel_futures=True)
        if refusals:
            named = "\n".join(f"{name} {each.name}: {why}" for each, why in refusals)
            raise refusals[0][1] if len(batch) == 1 else type(refusals[0][1])(named)


def _result(document: "Document", applied: Applied) -> dict[str, Any]:
    result = {"kind": document.kind, "name": document.name, **applied.result}
    if applied.watched:
        last = applied.watched.last
        result |= {"succeeded": last.succeeded, "message": last.text, "status": last.result}
    return result
