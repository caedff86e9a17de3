"""What `tw job start` says, given the store's real reply."""

from types import SimpleNamespace

from opentwine.activities import job_commands
from opentwine.cli import job_commands as cli
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM
from opentwine.store.views.jobs import job_summary
from support.bare_region import BareRegion


def test_start_says_starting_only_if_a_task_will_start(database, monkeypatch, capsys):
    region = BareRegion(database, monkeypatch)
    region.add_host("a")

    def start(job):
        region.run(job_commands.run, SYSTEM, job, commands.start)
        return region.run(job_summary, SYSTEM, job)

    def said(job, *, stop_first):
        if stop_first:
            region.run(job_commands.run, SYSTEM, job, commands.stop)
            region.settle()
        cli.start(job, detach=True)
        region.settle()
        return capsys.readouterr().out

    monkeypatch.setattr(cli, "client", lambda: SimpleNamespace(jobs=SimpleNamespace(start=start)))
    region.submit("web")
    region.apply("once", type="batch")
    assert "running already" in said("web", stop_first=False)
    assert "starting" in said("web", stop_first=True)
    assert "starting" in said("once", stop_first=True)
    region.finish("once")
    for stop_first in (False, True):
        assert "nothing starts; `tw job restart once`" in said("once", stop_first=stop_first)
        assert not region.places("once")
