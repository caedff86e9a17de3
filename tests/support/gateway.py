"""A gateway in this process, with one token for each kind of caller, before a real Temporal."""

import contextlib

import grpc
from temporalio.client import Client

from opentwine.schemas.access import Caller
from opentwine.schemas.errors import Unauthenticated, Unavailable
from opentwine.schemas.settings import Settings
from opentwine.store.views.job_owner import owned_since
from opentwine.web.gateway import start_gateway
from opentwine.web.gateway.policy import SERVICE
from opentwine.web.signing import SigningKeys

# The key is the token.
CALLERS = {
    name: Caller(f"id-{name}", name, role, entitlement, host)
    for name, role, entitlement, host in [
        ("admin", "admin", None, None),
        ("operator", "operator", None, None),
        ("reader", "reader", None, None),
        ("red-operator", "operator", "red", None),
        ("red-reader", "reader", "red", None),
        ("red-controller", "controller", "red", None),
        ("blue-operator", "operator", "blue", None),
        ("blue-controller", "controller", "blue", None),
        ("host-1", "host", None, "host-1"),
        ("host-2", "host", None, "host-2"),
    ]
}


class Gateway:
    def __init__(self, address):
        self.address = address
        self.database_is_up = True
        self.channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])

    async def authenticate(self, token):
        if not self.database_is_up:
            raise Unavailable("PostgreSQL does not answer")
        if token not in CALLERS:
            raise Unauthenticated("the token is not known here")
        return CALLERS[token]

    async def client(self, token, tls=False, namespace="default"):
        return await Client.connect(self.address, api_key=token, tls=tls, namespace=namespace)

    def call(self, token, method, request, timeout=30):
        """One raw call. Awaiting it gives the reply's bytes."""
        body = request if isinstance(request, bytes) else request.SerializeToString()
        metadata = [("authorization", f"Bearer {token}")] if token else []
        path = method if method.startswith("/") else SERVICE + method
        return self.channel.unary_unary(path)(body, metadata=metadata, timeout=timeout)

    async def status(self, token, method, request, timeout=30):
        return await self.call(token, method, request, timeout).code()


@contextlib.asynccontextmanager
async def running_gateway(temporal_server, port, database=None, **settings):
    gateway = Gateway(f"127.0.0.1:{port}")
    settings = {"secret_key": "a test's secret", "gateway_listen": gateway.address} | settings
    given = Settings(database_url="", temporal_server=temporal_server, **settings)
    async with gateway.channel:
        server = await start_gateway(
            given,
            gateway.authenticate,
            lambda caller, job: database.call(owned_since, caller, job),
            database,
            SigningKeys(given.secret_key),
        )
        try:
            yield gateway
        finally:
            await server.stop(None)
