"""`tw login` and `tw logout`."""

import hashlib
import os
import secrets
import sys
import threading
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

import typer

from ..formats.inputs import read_input
from ..schemas.errors import BadInput, Refusal, Unauthenticated, Unavailable
from . import output
from .common import Json, Timeout
from .token import describe

if TYPE_CHECKING:
    from ..schemas.views.tokens import TokenView
    from ..sdk.client import Client

_Url = Annotated[str | None, typer.Argument(metavar="[URL]", help="Default: the server in use.")]
_SIGN_IN_TIMEOUT, _POLL_PERIOD = 600.0, 1.0


def login(
    url: _Url = None,
    role: Annotated[
        str | None,
        typer.Option(help="Such as reader or operator:shop. Default: what your groups give you."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the link in a browser.")] = True,
    with_token: Annotated[
        bool, typer.Option("--with-token", help="Save a token from standard input instead.")
    ] = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Sign in as yourself, through your company's identity provider.

    It prints a link, which you may open on any machine, and a code to enter there. Later commands
    use the token that it saves, unless TW_TOKEN is set.

    Example: tw login https://tw.example.com:7700
    """
    from ..schemas.people import Grant
    from ..sdk.client import Client, logins, transport

    try:
        query = {"role": str(Grant.parse(role))} if role else {}
    except ValueError as error:
        raise BadInput(f"--role: {error}") from None
    if role and with_token:
        raise BadInput("a token has its own role: leave --role out")
    if not (url := url or transport.find_url()):
        raise BadInput("name the server: tw login https://tw.example.com:7700")
    earlier = logins.find(url)
    ca_file = os.environ.get("TW_CA_FILE") or (earlier.ca_file if earlier else None)

    # The secret never leaves this machine until it is a token. The link has only its hash.
    secret = secrets.token_hex(24)
    terminal = hashlib.sha256(secret.encode()).hexdigest()
    token = _given_token() if with_token else f"twt_{terminal[:12]}_{secret}"
    with Client(url, token, ca_file=ca_file) as client:
        if with_token:
            view = client.tokens.whoami()
        else:
            start = client.pages.single_sign_on_url()
            _show_link(f"{start}?{urlencode(query | {'terminal': terminal})}", terminal, browser)
            view = _wait_for_token(client, _SIGN_IN_TIMEOUT if timeout is None else timeout)
    authority = Path(ca_file).absolute() if ca_file else None
    logins.save(logins.Login(url=url, token=token, ca_file=authority))
    output.report(as_json, view, f"signed in as {describe(view)}")
    if os.environ.get("TW_TOKEN"):
        output.note("TW_TOKEN is set, and is used instead until you unset it.")
    elif transport.find_url() != url:
        output.note(f"Commands go to {transport.find_url()} unless you set TW_URL={url}")


def _given_token() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Token", hide_input=True, err=True)).strip()
    if not (token := read_input("-", 1000).decode("utf-8-sig", errors="replace").strip()):
        raise BadInput("standard input is empty: pipe the token in")
    return token


def _show_link(link: str, terminal: str, browser: bool) -> None:
    from ..schemas.views.sign_in import terminal_code

    output.note(f"Open {link}")
    output.note(f"and enter the code {terminal_code(terminal)}")
    # Without a display, as over SSH, a text browser would take the terminal over.
    if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()):
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()


def _wait_for_token(client: "Client", timeout: float) -> "TokenView":
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(Unauthenticated, Unavailable):
            return client.tokens.whoami()
        time.sleep(_POLL_PERIOD)
    raise Refusal("the sign-in was not confirmed in time: run `tw login` again")


def logout(url: _Url = None, as_json: Json = False) -> None:
    """Forget the token that `tw login` saved. If it came from signing in, revoke it too.

    Example: tw logout
    """
    from ..sdk.client import Client, logins, transport

    url = url or transport.find_url()
    if not (saved := logins.find(url)):
        output.report(as_json, {"url": url, "revoked": False}, "you were not signed in")
        return
    logins.forget(saved)
    revoked = False
    try:
        with Client(saved.url, saved.token, ca_file=saved.ca_file) as client:
            if (view := client.tokens.whoami()).subject:
                revoked = bool(client.tokens.revoke(view.id))
    except Unauthenticated:
        pass
    except Refusal as error:
        raise Refusal(f"the token is forgotten here, but was not revoked: {error}") from None
    output.report(as_json, {"url": saved.url, "revoked": revoked}, f"signed out of {saved.url}")
