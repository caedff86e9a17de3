"""Finds a server, fails over between several, pages lists, and raises errors as exceptions."""

import logging
import os
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from ...schemas import errors
from ...schemas.addresses import is_loopback
from ...schemas.dev_folder import default_dev_folder, read_dev_env
from ...schemas.errors import BadInput, Refusal, Unauthenticated, Unavailable
from ...schemas.units import check_name
from ...schemas.views.common import API_ROOT, MAX_PAGE, MISSING_HEADER, NEXT_HEADER, Error
from . import logins

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)

_REFUSALS: dict[int, type[Refusal]] = {
    400: BadInput,
    401: Unauthenticated,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    408: Unavailable,
    413: BadInput,
    422: BadInput,
    429: Unavailable,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
}
_CONNECT_TIMEOUT = 5.0
_RATE_RETRIES, _LONGEST_PAUSE = 5, 10


@dataclass(frozen=True)
class Server:
    urls: list[httpx.URL]
    token: str = field(repr=False)
    ca_file: Path | None = None


def find_url() -> str | None:
    """The server to use if none is named."""
    url = os.environ.get("TW_URL") or read_dev_env(default_dev_folder()).get("TW_URL")
    if not url and (latest := logins.find(None)):
        return latest.url
    return url


def find_server(url: str | None, token: str | None, ca_file: str | Path | None) -> Server:
    url = url or find_url()
    if not url:
        raise Unavailable(
            "no server is known: set TW_URL and TW_TOKEN, or start `tw dev`, or run `tw login URL`"
        )
    token = token or os.environ.get("TW_TOKEN")
    authority = ca_file or os.environ.get("TW_CA_FILE")
    if not token and (login := logins.find(url)):
        token, authority = login.token, authority or login.ca_file
    # Never send the dev stack's token to another server.
    if not token and (dev := read_dev_env(default_dev_folder())).get("TW_URL") == url:
        token = dev.get("TW_TOKEN")
    token = (token or "").strip()
    if not token:
        raise Unauthenticated("there is no token: set TW_TOKEN, or run `tw login`")
    if not (token.isascii() and token.isprintable()):
        raise BadInput("the token contains invalid characters: check TW_TOKEN")
    urls = [_parse_url(each.strip()) for each in url.strip(", ").split(",")]
    return Server(urls, token, Path(authority) if authority else None)


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.rstrip("/"))
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise BadInput(f"{text!r} is not a server's address: write it like https://tw.example.com:7700")


def _tls_context(server: Server) -> ssl.SSLContext:
    if all(url.scheme == "http" for url in server.urls):
        # Loading the system's CA certificates would take longer than most requests.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=server.ca_file)
    except OSError as error:
        raise BadInput(f"cannot use {server.ca_file} as a CA file: {error.strerror}") from None


def segment(name: str) -> str:
    """Checks that a name is valid, and so safe to put in a URL's path."""
    try:
        return check_name(name)
    except ValueError as error:
        raise BadInput(str(error)) from None


class Transport:
    def __init__(self, server: Server, timeout: float) -> None:
        self._urls = server.urls
        self._timeout = timeout
        self.token, self.tls = server.token, _tls_context(server)
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {server.token}"},
            verify=self.tls,
            # A proxy cannot reach this machine's loopback.
            trust_env=not all(is_loopback(url.host) for url in server.urls),
        )

    @property
    def address(self) -> str:
        """The URL of the server that answered last."""
        return str(self._urls[0]).rstrip("/")

    @property
    def urls(self) -> list[str]:
        """Every server, with the one that answered last first."""
        return [str(url).rstrip("/") for url in self._urls]

    def close(self) -> None:
        self._http.close()

    def call(
        self, model: type[Model], method: str, path: str, body: Any = None, /, **query: Any
    ) -> Model:
        return self._parse(model, self.json(method, path, body, query)[0])

    def get(self, model: type[Model], path: str, /, **query: Any) -> Model:
        return self.call(model, "GET", path, **query)

    def post(self, model: type[Model], path: str, body: Any = None, /, **query: Any) -> Model:
        return self.call(model, "POST", path, body, **query)

    def pages(
        self, model: type[Model], path: str, /, limit: int | None = None, **query: Any
    ) -> Iterator[Model]:
        """Yields a list's first `limit` entries, or all. Pages are fetched as they are needed."""
        while limit is None or limit > 0:
            size = min(limit or MAX_PAGE, MAX_PAGE)
            items, headers = self.json("GET", path, None, query | {"limit": size})
            yield from (self._parse(model, item) for item in items)
            if NEXT_HEADER not in headers:
                return
            query["after"] = headers[NEXT_HEADER]
            limit = limit and limit - len(items)

    def lines(
        self, model: type[Model], method: str, path: str, body: Any = None, /, **query: Any
    ) -> Iterator[Model]:
        """Yields the values of a reply that has one JSON value on each line, as they arrive."""
        with self._open(method, path, body, query) as response:
            for line in response.iter_lines():
                if line:
                    yield model.model_validate_json(line)

    def json(
        self, method: str, path: str, body: Any, query: Mapping[str, Any]
    ) -> tuple[Any, httpx.Headers]:
        with self._open(method, path, body, query) as response:
            response.read()
        if missing := response.headers.get(MISSING_HEADER):
            log.warning("this leaves out the jobs of %s, whose database is unavailable", missing)
        try:
            return response.json(), response.headers
        except ValueError:
            raise Refusal(f"{self._urls[0]} did not answer with JSON: is it OpenTwine?") from None

    def _parse(self, model: type[Model], value: Any) -> Model:
        try:
            return model.model_validate(value)
        except ValidationError as error:
            raise Refusal(
                f"the reply of {self._urls[0]} is not a {model.__name__}: is it another release?"
            ) from error

    @contextmanager
    def _open(
        self, method: str, path: str, body: Any, query: Mapping[str, Any]
    ) -> Iterator[httpx.Response]:
        with closing(self._send(method, path, body, query)) as response:
            try:
                yield response
            except httpx.RequestError as error:
                raise Unavailable(f"the connection to {self._urls[0]} broke") from error

    def _send(self, method: str, path: str, body: Any, query: Mapping[str, Any]) -> httpx.Response:
        """Tries each server in turn, but never repeats a change that one may have received."""
        failures, urls = [], self._urls
        for at, url in enumerate(urls):
            try:
                response = self._send_with_retries(
                    self._request(method, f"{url}{API_ROOT}{path}", body, query)
                )
                if not response.is_success:
                    raise _refusal(url, response)
            except Unavailable as error:
                if method != "GET":
                    raise
                failures.append(str(error))
            except httpx.RequestError as error:
                cause = str(error) or type(error).__name__
                unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                if method != "GET" and not unsent:
                    raise Unavailable(
                        f"{url} did not answer ({cause}); the change may have been made"
                    ) from error
                failures.append(f"cannot reach {url}: {cause}")
            else:
                self._urls = urls[at:] + urls[:at]
                return response
        raise Unavailable("; ".join(dict.fromkeys(failures)))

    def _send_with_retries(self, request: httpx.Request) -> httpx.Response:
        """Sends a request, and retries if it is rate-limited, since it then changed nothing."""
        for _ in range(_RATE_RETRIES):
            response = self._http.send(request, stream=True)
            pause = response.headers.get("Retry-After", "")
            if response.status_code != 429 or not pause.isdecimal():
                return response
            response.close()
            time.sleep(min(int(pause), _LONGEST_PAUSE))
        return self._http.send(request, stream=True)

    def _request(self, method: str, url: str, body: Any, query: Mapping[str, Any]) -> httpx.Request:
        """`body` is JSON already if it is bytes. A `wait` in the query lengthens the time-out."""
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        try:
            return self._http.build_request(
                method,
                url,
                params={k: v for k, v in query.items() if v is not None and v is not False},
                headers=None if body is None else {"Content-Type": "application/json"},
                timeout=httpx.Timeout(
                    self._timeout + (query.get("wait") or 0), connect=_CONNECT_TIMEOUT
                ),
                **content,
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise BadInput(f"this cannot be sent: {error}") from None


def _refusal(url: httpx.URL, response: httpx.Response) -> Refusal:
    with closing(response):
        try:
            message = Error.model_validate_json(response.read()).error.message
        except ValidationError:
            message = f"{url} answered {response.status_code} {response.reason_phrase}"
    return _REFUSALS.get(response.status_code, Refusal)(message)


class Resource:
    """One part of the API."""

    def __init__(self, transport: Transport) -> None:
        self._api = transport
