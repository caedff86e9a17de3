"""Checks that a host can reach its servers and their gateways, and that they accept its token."""

import socket
import ssl
import time
from dataclasses import replace
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from ... import __version__
from ...host.settings import AgentSettings
from ...schemas.errors import BadInput
from ...schemas.messages.agent_api import LAUNCHES_PATH, LaunchRequest
from ...schemas.views.common import API_ROOT
from .findings import Finding, ok, problem, warning

_TIMEOUT = 15
_MOST_SKEW = 60


def trusting(ca_file: Path | None, authority: str = "") -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file, cadata=authority or None)
    except (OSError, TypeError) as error:
        raise BadInput(f"{ca_file or 'the CA file'} is not a PEM certificate: {error}") from None


def check_servers(
    settings: AgentSettings, tls: ssl.SSLContext, token: str, *, of_host: bool = True
) -> list[Finding]:
    """A server that is down is only a warning while another works."""
    with httpx.Client(verify=tls, trust_env=False, timeout=_TIMEOUT) as http:
        results = [_check_server(http, url, settings, token, of_host) for url in settings.urls]
    findings = [finding for result in results for finding in result]
    if any(all(each.level != "problem" for each in result) for result in results):
        return [replace(f, level="warning") if f.level == "problem" else f for f in findings]
    return findings


def _check_server(
    http: httpx.Client, url: str, settings: AgentSettings, token: str, of_host: bool
) -> list[Finding]:
    try:
        reply = http.get(f"{url}/healthz")
        about = reply.raise_for_status().json()
        version, port = str(about["version"]), about.get("gateway_port")
        findings = [ok("server", f"{url} answers")]
        if token:
            check = _check_host_token if of_host else _check_user_token
            findings.append(check(http, url, {"Authorization": f"Bearer {token}"}, settings))
    except httpx.HTTPStatusError as error:
        message = f"{url} answers {error.response.status_code}: {error.response.text[:200]}"
        return [problem("server", message, "Run `tw doctor` on that server.")]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return [problem("server", f"{url} does not answer: {error}", _remedy(str(error)))]
    except (ValueError, KeyError, TypeError):
        return [problem("server", f"{url} is not an OpenTwine server", "Correct TW_URL.")]
    if version != __version__:
        message = f"{url} runs release {version}, and this machine {__version__}"
        findings.append(warning("release", message, "Upgrade the servers first, then the hosts."))
    if date := reply.headers.get("date"):
        skew = abs(parsedate_to_datetime(date).timestamp() - time.time())
        if skew > _MOST_SKEW:
            message = f"this machine's clock differs from that of {url} by {skew:.0f} s"
            findings.append(warning("clock", message, "Run `timedatectl set-ntp true` on both."))
    own = [f"{urlsplit(url).hostname}:{port}"] if port else []
    return findings + [_check_gateway(address) for address in settings.gateways or own]


def _remedy(error: str) -> str:
    if "mismatch" in error:
        return (
            "Use a name that its certificate has, or add one: `tw install server --address NAME`."
        )
    if "expired" in error or "not yet valid" in error:
        return "Check this machine's clock, and run `tw doctor` on that server."
    if "CERTIFICATE_VERIFY_FAILED" in error:
        return "Give this host the region's CA certificate: `tw install agent --ca-file FILE`."
    return "Check the address, with http or https, and that no firewall closes its port."


def _check_host_token(
    http: httpx.Client, url: str, headers: dict[str, str], settings: AgentSettings
) -> Finding:
    """Asks for the specs of no task, which changes nothing and needs this host's own token."""
    name = settings.facts.name
    request = LaunchRequest(host=name, agent_id="doctor", job="none", attempts=[])
    reply = http.post(url + LAUNCHES_PATH, json=request.model_dump(mode="json"), headers=headers)
    if reply.status_code == 401:
        remedy = (
            f"To join again, delete {settings.folder / 'token'} and run the line that "
            "`tw install server` prints."
        )
        return problem("token", f"it is refused: {reply.json()['error']['message']}", remedy)
    if reply.status_code == 403:
        remedy = "Run `tw install agent --name NAME`, with the name that the token is for."
        return problem("token", reply.json()["error"]["message"], remedy)
    # A conflict is about the agent's id, which the server compares after it has accepted the token.
    if reply.status_code != 409:
        reply.raise_for_status()
    return ok("token", f"the server accepts it as that of {name}")


def _check_user_token(
    http: httpx.Client, url: str, headers: dict[str, str], _: AgentSettings
) -> Finding:
    reply = http.get(f"{url}{API_ROOT}/whoami", headers=headers)
    if reply.status_code == 401:
        message = f"it is refused: {reply.json()['error']['message']}"
        return problem("token", message, "Correct TW_TOKEN, or ask an admin for a new one.")
    # A host's token is valid too, but may not ask this.
    if reply.status_code != 403:
        reply.raise_for_status()
    return ok("token", "the server accepts it")


def _check_gateway(address: str) -> Finding:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT).close()
    except (OSError, ValueError, OverflowError) as error:
        message = f"the gateway {address} does not answer, so no task can start here: {error}"
        return problem("gateway", message, "Open that port, or set TW_TEMPORAL_ADDRESS.")
    return ok("gateway", f"{address} takes connections")
