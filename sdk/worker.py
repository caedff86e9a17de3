"""Runs a controller as a Temporal worker, connected through the gateway."""

import asyncio
import contextlib
import logging
import os
import signal
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import httpx
from temporalio import activity
from temporalio.client import Client
from temporalio.service import TLSConfig
from temporalio.worker import Worker

from ..formats.certificates import check_authority, read_pem
from ..schemas.addresses import is_loopback
from ..schemas.dev_folder import default_dev_folder, read_dev_env
from ..schemas.errors import BadInput, Forbidden, Unavailable
from ..schemas.names import controller_queue
from ..schemas.taskcontrol import ACTIVITY, Request, Response
from ..schemas.units import check_name
from .controller import Controller

CONNECT_TIMEOUT = 15.0

log = logging.getLogger("opentwine.controller")


@dataclass(frozen=True)
class Gateway:
    address: str
    namespace: str = "default"
    token: str | None = field(default=None, repr=False)
    # The API's servers, separated by commas. They serve requests that are too large for Temporal.
    url: str | None = None
    ca_file: Path | None = None

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        given = {key: value for key, value in environment.items() if value}
        if "TW_TEMPORAL_ADDRESS" not in given:
            dev = read_dev_env(default_dev_folder())
            if given.get("TW_URL", dev.get("TW_URL")) == dev.get("TW_URL"):
                given = dev | given
        if "TW_TEMPORAL_ADDRESS" not in given:
            raise BadInput(
                "no gateway is known: set TW_TEMPORAL_ADDRESS and TW_TOKEN, or start `tw dev`"
            )
        ca_file = Path(given["TW_CA_FILE"]) if "TW_CA_FILE" in given else None
        if ca_file and not ca_file.is_file():
            raise BadInput(f"TW_CA_FILE names {ca_file}, which is not a file")
        return cls(
            address=given["TW_TEMPORAL_ADDRESS"],
            namespace=given.get("TW_TEMPORAL_NAMESPACE", "default"),
            token=given.get("TW_TOKEN"),
            url=given.get("TW_URL"),
            ca_file=ca_file,
        )

    @property
    def uses_tls(self) -> bool:
        """Follows the API's URL. Without a URL, uses TLS with a CA file or a remote gateway."""
        if self.url:
            return self.url.lower().lstrip(", ").startswith("https:")
        if self.ca_file:
            return True
        return not is_loopback(self.address.rpartition(":")[0])

    async def connect(self) -> Client:
        authority = read_pem("TW_CA_FILE", self.ca_file) if self.uses_tls else None
        if authority:
            check_authority("TW_CA_FILE", authority, [self.address.rpartition(":")[0]])
        tls = TLSConfig(server_root_ca_cert=authority) if self.uses_tls else False
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                return await Client.connect(
                    self.address, namespace=self.namespace, api_key=self.token, tls=tls
                )
        except (RuntimeError, ValueError, TimeoutError) as error:
            if "Unauthenticated" in str(error) or "PermissionDenied" in str(error):
                raise Forbidden(f"the gateway at {self.address} refused TW_TOKEN") from error
            cause = str(error)[:300] or "no answer in time"
            raise Unavailable(f"cannot reach the gateway at {self.address}: {cause}") from error

    async def whole(self, request: Request) -> Request:
        """Fetches the full request from the API, if its lists were truncated."""
        if request.more is None:
            return request
        if self.url is None:
            raise BadInput(f"job {request.job} is too large for one message: set TW_URL")
        servers = [each.strip().rstrip("/") for each in self.url.split(",") if each.strip()]
        paths = (request.more.removeprefix(server) for server in servers)
        path = next((each for each in paths if each.startswith("/")), None)
        if path is None:
            raise BadInput(f"the rest of the request is not under TW_URL: {request.more[:200]}")
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        trust, failures = ssl.create_default_context(cafile=self.ca_file), []
        timeout = httpx.Timeout(30, connect=2)
        async with httpx.AsyncClient(verify=trust, timeout=timeout) as client:
            for server in servers:
                try:
                    reply = (await client.get(server + path, headers=headers)).raise_for_status()
                    return Request.model_validate_json(reply.content)
                except httpx.HTTPError as error:
                    failures.append(
                        f"{server}: {str(error).partition(' for url')[0] or 'timed out'}"
                    )
        raise Unavailable(f"cannot fetch the request of job {request.job} ({'; '.join(failures)})")


async def serve_controller(
    controller: Controller, name: str, entitlement: str = "default", gateway: Gateway | None = None
) -> None:
    """Answer for the jobs that say `controller: {name: NAME}`, until cancelled."""
    try:
        queue = controller_queue(check_name(entitlement), check_name(name))
    except ValueError as error:
        raise BadInput(str(error)) from error
    chosen = gateway or Gateway.from_environment()
    last_said: dict[str, str] = {}

    @activity.defn(name=ACTIVITY)
    async def task_control(message: dict[str, Any]) -> dict[str, Any]:
        request = await chosen.whole(Request.model_validate(message))
        response = await controller.respond(request)
        summary = _summary(request, response)
        if request.pending and (response.ack or last_said.get(request.job) != summary):
            log.info("%s: %s", request.job, summary)
        last_said[request.job] = summary
        return response.model_dump(mode="json", exclude_none=True)

    worker = Worker(await chosen.connect(), task_queue=queue, activities=[task_control])
    log.info("answering on %s through %s", queue, chosen.address)
    try:
        await worker.run()
    except RuntimeError as error:
        cause = str(error.__cause__ or error)[:300]
        raise Unavailable(f"cannot take calls on {queue}: {cause}") from error


def run_controller(
    controller: Controller, name: str, entitlement: str = "default", gateway: Gateway | None = None
) -> None:
    """`serve_controller` as a program's main function. Returns on Ctrl-C or SIGTERM."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(log.level or logging.INFO)

    async def main() -> None:
        serving = asyncio.create_task(serve_controller(controller, name, entitlement, gateway))
        # Only the main thread may handle signals.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await serving

    asyncio.run(main())


def _summary(request: Request, response: Response) -> str:
    acked = set(response.ack)
    approved = [f"{op.kind} of task {op.task}" for op in request.pending if op.id in acked]
    listed = ", ".join(approved[:5]) + (f" and {len(approved) - 5} more" if approved[5:] else "")
    verdict = f"approved {listed}" if approved else f"holding {len(request.pending)}"
    return f"{verdict} ({response.reason})" if response.reason else verdict
