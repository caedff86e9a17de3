"""`tw validate`, `tw plan` and `tw apply`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..schemas.errors import BadInput, Refusal
from .common import Detach, Json, Timeout, client
from .kinds import KINDS, Applied
from .output import note, print_json, print_json_list, say
from .progress import exit_unless, follow

if TYPE_CHECKING:
    from ..formats.documents import Document
    from ..schemas.plan import Plan
    from .documents import Documents

Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE|FOLDER...", help="YAML or JSON, or a folder of them; - is standard input."
    ),
]
Variables = Annotated[
    list[str] | None,
    typer.Option("--var", metavar="NAME=VALUE", help="Set a variable. Wins over --var-file."),
]
VariableFiles = Annotated[
    list[str] | None,
    typer.Option("--var-file", metavar="FILE", help="Variables, as YAML, JSON or NAME=VALUE."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Make warnings errors.")]
_PARALLEL_REQUESTS = 8
_WOULD_CHANGE = 3


def _read(files: Files, var: Variables, var_file: VariableFiles, strict: bool) -> "Documents":
    from .documents import Documents

    documents = Documents(files, var or [], var_file or [], strict)
    documents.refuse_warnings()
    return documents


def validate(
    files: Files,
    var: Variables = None,
    var_file: VariableFiles = None,
    strict: Strict = False,
    as_json: Json = False,
) -> None:
    """Check files, without a server.

    Example: tw validate web.yaml --strict
    """
    documents = _read(files, var, var_file, strict)
    if as_json:
        print_json_list(_named(each, documents) for each in documents.all)
        return
    for each in documents.all:
        say(f"{each.kind} {each.name}: valid")


def _named(document: "Document", documents: "Documents") -> dict[str, Any]:
    key = (document.kind, document.name)
    warnings = [each for each in documents.warnings if (each.kind, each.name) == key]
    return {"kind": key[0], "name": key[1]} | ({"warnings": warnings} if warnings else {})


def plan(
    files: Files,
    var: Variables = None,
    var_file: VariableFiles = None,
    strict: Strict = False,
    detailed_exitcode: Annotated[
        bool, typer.Option("--detailed-exitcode", help="Exit with 3 if something would change.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what `tw apply` would do, and whether it fits.

    Example: tw plan web.yaml --var env=production
    """
    documents = _read(files, var, var_file, strict)
    plans = client().documents.plan(documents.all)
    documents.warn(warning for each in plans for warning in each.warnings)
    documents.refuse_warnings()
    if as_json:
        print_json(plans)
    else:
        _print_plans(plans, documents.all)
    if detailed_exitcode and any(each.action != "none" for each in plans):
        raise typer.Exit(_WOULD_CHANGE)


def _print_plans(plans: Sequence["Plan"], documents: Sequence["Document"]) -> None:
    from .plans import describe_plan

    written = {(str(each.kind), each.name): each.model_fields_set for each in documents}
    for each in plans:
        if each.action == "create":
            # Show only the fields that the file sets, not every default.
            fields = written[each.kind, each.name] - {"kind", "name"}
            each.changes = [change for change in each.changes if change.path in fields]
        for line in describe_plan(each):
            say(line)
    if len(plans) == 1 and plans[0].action != "none" and hasattr(plans[0], "revision"):
        say(f"To apply it only if nobody changes it first: --if-revision {plans[0].revision}")


def apply(
    files: Files,
    var: Variables = None,
    var_file: VariableFiles = None,
    strict: Strict = False,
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

    documents = _read(files, var, var_file, strict)
    _check(documents, if_revision, strict)
    applied: list[tuple[Document, Applied]] = []
    for document, outcome in _submit(in_apply_order(documents.all, KINDS), if_revision):
        documents.warn(outcome.warnings)
        (note if as_json else say)(f"{document.kind} {document.name}: {outcome.text}")
        applied.append((document, outcome))
    watched = [] if detach else [outcome.watched for _, outcome in applied if outcome.watched]
    succeeded = not watched or follow(watched, as_json=as_json, timeout=timeout)
    if as_json:
        print_json(
            [_named(document, documents) | _result(outcome) for document, outcome in applied]
        )
    exit_unless(succeeded)


def _check(documents: "Documents", if_revision: int | None, strict: bool) -> None:
    jobs = [each for each in documents.all if each.kind == "job"]
    if if_revision is not None and len(jobs) != 1:
        raise BadInput(f"--if-revision needs exactly one job, not {len(jobs)}")
    # Applying a single document is atomic and returns its warnings, so it needs no separate check.
    # A job with `regions` is the exception.
    if len(documents.all) > 1 or strict or any(getattr(job, "regions", None) for job in jobs):
        revisions = {} if if_revision is None else {jobs[0].name: if_revision}
        documents.warn(client().documents.check(documents.all, if_revisions=revisions))
        documents.refuse_warnings()


def _batches(documents: Sequence["Document"]) -> Iterator[list["Document"]]:
    """A job is recorded after those that it follows, so that it waits for their new revisions."""
    from ..schemas.job_order import in_stages

    for kind in KINDS:
        named = {each.name: each for each in documents if each.kind == kind}
        after = {name: getattr(each, "after", ()) for name, each in named.items()}
        yield from ([named[name] for name in stage] for stage in in_stages(after))


def _submit(
    documents: Sequence["Document"], if_revision: int | None
) -> Iterator[tuple["Document", Applied]]:
    """Submits the documents and yields each accepted one, even if another is refused."""
    from concurrent.futures import ThreadPoolExecutor

    client()
    for batch in _batches(documents):
        name = batch[0].kind
        kind = KINDS[name]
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


def _result(applied: Applied) -> dict[str, Any]:
    result = dict(applied.result)
    if applied.watched:
        last = applied.watched.last
        result |= {"succeeded": last.succeeded, "message": last.text, "status": last.result}
    return result
