"""`tw secret`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ..formats.inputs import read_input
from ..schemas.errors import BadInput, Refusal
from . import output
from .common import Detach, Json, Timeout, client, group
from .job_progress import describe_submission, watch_rollout
from .progress import exit_unless, follow

if TYPE_CHECKING:
    from ..schemas.views.secrets import SecretSet, SecretsSet, SecretView

app = group("Set, list and delete secrets, and change their key. Their values are never shown.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Owner = Annotated[str | None, typer.Option(help="Default: the token's own, or default.")]
# This is above the server's limit, so that the server's error can name the limit.
_MAX_INPUT_BYTES = 256 * 1024


def _value(name: str, file: str | None) -> str:
    if file is None and sys.stdin.isatty():
        return str(typer.prompt(f"Value of {name}", hide_input=True, err=True))
    try:
        value = read_input(file or "-", _MAX_INPUT_BYTES).decode()
    except UnicodeDecodeError:
        raise BadInput("a secret is UTF-8 text: encode anything else, as with base64") from None
    line = value.removesuffix("\n").removesuffix("\r")
    if file is None and "\n" not in line:
        value = line
    if not value:
        raise BadInput(
            f"{file} is empty" if file else "the value is empty: pipe it in, or use --from-file"
        )
    return value


@app.command("set")
def set_secret(
    name: Name,
    entitlement: Owner = None,
    from_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take this file's content, exactly.")
    ] = None,
    detach: Detach = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Set a secret, and roll out the jobs that use it.

    The value comes from a prompt, a file or standard input. If standard input is a single line, its
    line break is removed.

    Example: openssl rand -hex 24 | tw secret set db-password --entitlement shop
    """
    secret = client().secrets.set(name, _value(name, from_file), entitlement=entitlement)
    _follow_rollouts(secret, [secret], detach, timeout, as_json)


@app.command("set-many")
def set_many(
    pairs: Annotated[list[str], typer.Argument(metavar="NAME=FILE...")],
    entitlement: Owner = None,
    detach: Detach = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Set several secrets together, with one rollout for each job that uses them.

    Each value is a file's content, exactly.

    Example: tw secret set-many tls-cert=tls.crt tls-key=tls.key
    """
    values: dict[str, str] = {}
    for position, pair in enumerate(pairs, 1):
        name, _, file = pair.partition("=")
        if not name or not file:
            raise BadInput(f"argument {position} is not NAME=FILE")
        if name in values:
            raise BadInput(f"the secret {name} is given twice")
        try:
            values[name] = _value(name, file)
        except BadInput as error:
            raise BadInput(f"secret {name}: {error}") from None
    done = client().secrets.set_many(values, entitlement=entitlement)
    _follow_rollouts(done, done.secrets, detach, timeout, as_json)


def _follow_rollouts(
    done: "SecretSet | SecretsSet",
    secrets: "Sequence[SecretView]",
    detach: bool,
    timeout: Timeout,
    as_json: bool,
) -> None:
    tell = output.note if as_json else output.say
    for one in secrets:
        tell(f"secret {one.name} of entitlement {one.entitlement} is at version {one.version}")
    for each in done.rollouts:
        tell(f"job {each.job}: {describe_submission(each)}")
    watched = [] if detach else list(filter(None, map(watch_rollout, done.rollouts)))
    succeeded = follow(watched, as_json=as_json, timeout=timeout)
    if as_json:
        output.print_json(done)
    exit_unless(succeeded)


@app.command("list")
def list_secrets(
    entitlement: Annotated[str | None, typer.Option(help="Only this entitlement's.")] = None,
    as_json: Json = False,
) -> None:
    """List secrets by name.

    Example: tw secret list --entitlement shop
    """
    columns = output.fields("entitlement", "name", "version", "updated_at", "author")
    secrets = client().secrets.list(entitlement=entitlement)
    output.print_list(as_json, secrets, columns, "No secrets.")


@app.command()
def delete(name: Name, entitlement: Owner = None, as_json: Json = False) -> None:
    """Delete a secret that no job uses, with all its versions.

    Example: tw secret delete db-password
    """
    deleted = client().secrets.delete(name, entitlement=entitlement)
    output.report(as_json, deleted, f"secret {name}: deleted")


@app.command()
def rekey(as_json: Json = False) -> None:
    """Change the key that encrypts secrets, with no outage. Admins only.

    First restart the servers and schedulers, one at a time, with a new TW_SECRET_KEY and with the
    present one in TW_OLD_SECRET_KEY. This command then encrypts everything with the new key. If it
    is interrupted, run it again.

    Example: tw secret rekey
    """
    done = client().secrets.rekey()
    output.report(as_json, done, f"values newly encrypted with key {done.key}: {done.encrypted}")
    problems = [
        f"the database of {shard} is unavailable: keep TW_OLD_SECRET_KEY, and run this again later"
        for shard in done.unavailable
    ]
    if lost := done.unreadable:
        named = ", ".join(lost[:10]) + (f" and {len(lost) - 10} more" if lost[10:] else "")
        problems.append(
            f"no key of the server decrypts {named}: put the key that they were set with in "
            "TW_OLD_SECRET_KEY and run this again, or else set them again"
        )
    if problems:
        raise Refusal("\n".join(problems))
    output.note(
        "Nothing stored needs TW_OLD_SECRET_KEY any more. Remove it from the settings, but keep it "
        "for as long as you keep older backups."
        if done.has_old_key
        else "The key has NOT changed: the servers have no new one. See `tw secret rekey --help`."
    )
