"""`tw token`."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Json, client, group

if TYPE_CHECKING:
    from ..schemas.views.tokens import TokenView

app = group("Create, list and revoke tokens.")

_ROLES = "admin, operator, reader, controller, host, or join (lets new hosts in, for an hour)."


@app.command()
def create(
    role: Annotated[str, typer.Option(help=_ROLES)],
    entitlement: Annotated[str | None, typer.Option(help="Limit it to this team.")] = None,
    host: Annotated[str | None, typer.Option(help="For the role host: which one.")] = None,
    name: Annotated[str | None, typer.Option(help="Shown as the author of changes.")] = None,
    expires_in: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Such as 30d. Default: never."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a token and print it. It is shown only once.

    Example: tw token create --role operator --entitlement shop --name shop-ci --expires-in 90d
    """
    made = client().tokens.create(
        role, name=name, entitlement=entitlement, host=host, expires_in=expires_in
    )
    output.report(as_json, made, made.token)


@app.command("list")
def list_tokens(
    role: Annotated[str | None, typer.Option(help=_ROLES)] = None,
    ended: Annotated[bool, typer.Option("--all", help="Also revoked and expired ones.")] = False,
    as_json: Json = False,
) -> None:
    """List tokens, without their secrets.

    Example: tw token list --role operator
    """
    names = ["id", "name", "role", "entitlement", "host", "created_at", "expires_at"]
    columns = output.fields(*names, *(["revoked_at"] if ended else []))
    output.print_list(as_json, client().tokens.list(role=role, ended=ended), columns, "No tokens.")


@app.command()
def revoke(token_id: Annotated[str, typer.Argument(metavar="ID")], as_json: Json = False) -> None:
    """Revoke a token, with immediate effect.

    Example: tw token revoke 3f9c1a7be204
    """
    token = client().tokens.revoke(token_id)
    output.report(as_json, token, f"token {token.name}: revoked")


@app.command()
def whoami(as_json: Json = False) -> None:
    """Show the token in use.

    Example: tw token whoami
    """
    token = client().tokens.whoami()
    output.report(as_json, token, describe(token))


def describe(token: "TokenView") -> str:
    scope = f"entitlement {token.entitlement}" if token.entitlement else "every entitlement"
    until = f", until {output.cell(token.expires_at)}" if token.expires_at else ""
    return f"{token.name} ({token.id}): {token.role} of {scope}{until}"
