import inspect
import re

import pytest

from opentwine.sdk.testing import SimulatedJob
from opentwine.workflows.maintenance import Maintenance
from support.manual import ROOT, block_with, run_block

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)


def code_lines(source):
    lines = (line.partition("#")[0].strip() for line in source.splitlines())
    return [line for line in lines if line]


def test_the_readme_shows_the_real_maintenance_workflow():
    shown = code_lines(block_with("give_notice", "README.md"))
    assert shown == code_lines(inspect.getsource(Maintenance.run))[1:]


def test_the_readme_s_controller_takes_the_primary_last():
    job = SimulatedJob(3, refusals=0.3)
    job.rollout()
    record = job.run(run_block("class PrimaryLast", "README.md")["PrimaryLast"]())
    assert (record.finished, record.order, record.worst_down) == (True, [1, 2, 0], 1)


def test_the_manual_s_controller_passes_the_manual_s_tests():
    controller = run_block("class ReplicasFirst", "docs/controllers.md")
    names = run_block("def test_", "docs/controllers.md", **controller)
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert tests
    for test in tests:
        test()


def test_the_allocator_s_example_prints_what_its_comments_say(capsys):
    run_block("allocate(", "docs/allocator.md")
    promised = re.findall(r"(?m)^print.*# (.*)", block_with("allocate(", "docs/allocator.md"))
    assert capsys.readouterr().out.splitlines() == promised


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(
        r"\]\((?!https?:)([^)\s]+)\)", (ROOT / page).read_text(encoding="utf-8")
    ):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_is_linked_from_the_readme_or_the_guide_for_contributors():
    index = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("*.md"))
    assert [page for page in PAGES if page.startswith("docs/") and page not in index] == []
