"""Which certificates are refused at the start, and which authorities are trusted."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager

import pytest
import temporalio.api.workflowservice.v1 as api
from grpc import StatusCode

from opentwine.activities import notifications, prometheus, temporals
from opentwine.formats import certificates
from opentwine.host.settings import AgentSettings
from opentwine.schemas.errors import BadInput, Unavailable
from opentwine.schemas.settings import Settings
from opentwine.sdk import Gateway
from opentwine.sdk.testing import make_request
from support.certificates import authority, issue
from support.gateway import running_gateway
from support.manual import block_with
from support.outside import grpc_proxy
from support.waiting import eventually


@pytest.fixture
def company(tmp_path):
    return authority(tmp_path)


@pytest.fixture
def signed(tmp_path, company):
    return issue(tmp_path, "server", names=["127.0.0.1"], signer=company)


def start_agent(ca_file):
    given = {"TW_URL": "https://127.0.0.1:1", "TW_TOKEN": "t", "TW_CA_FILE": str(ca_file)}
    AgentSettings.read(given | {"TW_AGENT_NAME": "a"}).require_server()


async def test_a_self_signed_certificate_marked_as_an_authority_is_refused_with_the_remedy(
    tmp_path, claims
):
    """`openssl req -x509` makes them so. HTTP clients accept them, and Temporal's does not."""
    cert, key = issue(tmp_path, "plain", names=["127.0.0.1"], is_authority=True)
    nowhere = f"127.0.0.1:{claims.port()}"
    with pytest.raises(BadInput, match=r"TW_TLS_CERT .*CA:FALSE"):
        async with running_gateway(nowhere, claims.port(), tls_cert=cert, tls_key=key):
            pass
    with pytest.raises(BadInput, match=r"TW_CA_FILE .*CA:FALSE"):
        start_agent(cert)
    with pytest.raises(BadInput, match=r"TW_CA_FILE .*CA:FALSE"):
        await Gateway(nowhere, ca_file=cert).connect()
    with pytest.raises(BadInput, match=r"TW_TEMPORAL_TLS_CA .*CA:FALSE"):
        await temporals.connect(
            Settings(database_url="", temporal_server=nowhere, temporal_tls_ca=cert)
        )


async def test_the_manuals_self_signed_certificate_works(tmp_path, temporal, claims):
    command = block_with("openssl req", "docs/outside-services.md", "sh")
    command = command.replace("tw.example.com", "localhost")
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, capture_output=True)
    cert, key, port = tmp_path / "server.crt", tmp_path / "server.key", claims.port()
    async with running_gateway(temporal.address, port, tls_cert=cert, tls_key=key):
        client = await Gateway(f"localhost:{port}", token="admin", ca_file=cert).connect()
        assert (await client.count_workflows("WorkflowId = 'none'")).count == 0


def test_an_authority_with_a_name_of_its_own_is_not_mistaken_for_the_server(tmp_path):
    start_agent(issue(tmp_path, "vault", names=["ca.example.com"], is_authority=True)[0])
    with pytest.raises(BadInput, match="is the server's own"):
        start_agent(issue(tmp_path, "own", names=["ca.test", "127.0.0.1"], is_authority=True)[0])


def test_a_half_written_renewal_keeps_the_previous_certificate(
    tmp_path, signed, company, monkeypatch, caplog
):
    def build(chain, key):
        certificates.check_pair("TW_TLS", chain, key)
        return chain

    monkeypatch.setattr(certificates, "RENEWAL_PERIOD", 0)
    renewed = certificates.Renewed({"TW_TLS_CERT": signed[0], "TW_TLS_KEY": signed[1]}, build)
    before = signed[0].read_bytes()
    chain, key = (each.read_bytes() for each in issue(tmp_path, "next", signer=company))
    for content in (b"", chain[:200], chain):
        signed[0].write_bytes(content)
        assert renewed.current() == renewed.current() == before
    assert len(caplog.records) == 3 and "another certificate" in caplog.records[-1].message
    signed[1].write_bytes(key)
    assert renewed.current() == chain


@asynccontextmanager
async def https_server(pair, body):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        await reader.read()
        writer.close()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*pair)
    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture
def trust(monkeypatch):
    """Stands for adding an authority to the machine's, by moving where OpenSSL looks for them."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def add(pair):
        monkeypatch.setenv("SSL_CERT_FILE", str(pair[0]))
        # Setting it first makes pytest put it back, whatever the product has set meanwhile.
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "")
        monkeypatch.delenv("REQUESTS_CA_BUNDLE")

    return add


async def test_prometheus_and_destinations_may_be_under_the_machines_authorities(
    signed, company, trust, tmp_path
):
    answer = b'{"status": "success", "data": {"resultType": "scalar", "result": [0, "7"]}}'

    async def ask():
        async with prometheus.new_client() as http:
            reading = await prometheus.query(http, "main", f"https://{address}", "7")
        return reading, await notifications.send(f"jsons://{address}/", "title", "body")

    async with https_server(signed, answer) as address:
        trust(authority(tmp_path, "stranger"))
        assert ["be reached" in each for each in await ask()] == [True, True]
        trust(company)
        reading, error = await ask()
        assert (reading.value, error) == (7, "")


async def test_a_controller_fetches_a_large_request_from_any_server_that_the_machine_trusts(
    signed, company, trust, claims
):
    whole, cut = make_request(3, [0, 1, 2]), make_request(1, more="/api/v1/rest")
    async with https_server(signed, whole.model_dump_json().encode()) as address:
        urls = f"https://127.0.0.1:{claims.port()}, https://{address}/"
        trust(authority(signed[0].parent, "stranger"))
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await Gateway("", url=urls).whole(cut)
        assert await Gateway("", url=urls, ca_file=company[0]).whole(cut) == whole
        trust(company)
        assert await Gateway("", url=urls).whole(cut) == whole


async def test_polls_beyond_a_proxys_128_streams_get_further_connections(
    temporal, claims, tmp_path, company, signed, trust
):
    """The proxy is under the machine's authorities, and demands a client certificate."""
    trust(company)
    port, (cert, key) = claims.port(), issue(tmp_path, "client", signer=company)
    queues = [f"controller/red/c{number}" for number in range(300)]

    async def is_polled(queue):
        request = api.DescribeTaskQueueRequest(
            namespace="default", task_queue={"name": queue}, task_queue_type=2
        )
        reply = await gateway.call("admin", "DescribeTaskQueue", request)
        return api.DescribeTaskQueueResponse.FromString(reply).pollers

    with grpc_proxy(tmp_path, port, temporal.address, signed, company):
        async with running_gateway(
            f"127.0.0.1:{port}", claims.port(), temporal_tls_cert=cert, temporal_tls_key=key
        ) as gateway:
            assert await gateway.status("admin", "GetSystemInfo", b"") == StatusCode.OK
            polls = [
                gateway.call("admin", "PollActivityTaskQueue", poll, timeout=120)
                for queue in queues
                for poll in [
                    api.PollActivityTaskQueueRequest(
                        namespace="default", task_queue={"name": queue}
                    )
                ]
            ]
            for queue in queues[::-10]:
                await eventually(lambda queue=queue: is_polled(queue))
            assert not any(poll.done() for poll in polls)
            for poll in polls:
                poll.cancel()
