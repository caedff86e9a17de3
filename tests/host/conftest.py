import contextlib

import pytest


@pytest.fixture(scope="session")
def call_host(temporal):
    from support.agent_rig import HostCaller

    with contextlib.closing(HostCaller(temporal.address)) as caller:
        yield caller


@contextlib.contextmanager
def _rig_factory(call_host, tmp_path_factory):
    from support.agent_rig import AgentRig

    def make(folder=None, **env):
        scratch = tmp_path_factory.mktemp("agent")
        rig = AgentRig(folder or scratch / "state", call_host, scratch / "agent.log", **env)
        return cleanup.enter_context(contextlib.closing(rig))

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.fixture(scope="session")
def agent(call_host, tmp_path_factory):
    """A running agent that tests share."""
    with _rig_factory(call_host, tmp_path_factory) as make:
        yield make().start_agent()


@pytest.fixture
def new_agent(call_host, tmp_path_factory):
    """Creates agents, not yet started, that the test may break. Keyword arguments set variables."""
    with _rig_factory(call_host, tmp_path_factory) as make:
        yield make
