"""An agent behind the real gateway, with TLS."""

import asyncio
import ssl

from support.agent_rig import StandInServer
from support.certificates import self_signed
from support.gateway import running_gateway


async def test_the_agent_works_over_tls_and_comes_back_with_its_gateway(
    new_agent, temporal, claims, tmp_path
):
    cert, key = self_signed(tmp_path, "localhost")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    port = claims.port()
    agent = new_agent(TW_CA_FILE=str(cert))
    agent.server.close()
    agent.server = StandInServer(port, tls)
    # The test gateway knows this host, by a token that is its name.
    agent.name = agent.server.token = "host-1"
    agent.env |= {"TW_URL": agent.server.url, "TW_AGENT_NAME": "host-1", "TW_TOKEN": "host-1"}
    agent.start_agent()

    for _ in range(2):
        async with running_gateway(temporal.address, port, tls_cert=cert, tls_key=key):
            await asyncio.to_thread(lambda: agent.run("exec sleep 600").until(healthy=True))
