import re
from typing import get_args

import pytest

from opentwine.formats.documents import Document, parse_document, read_documents
from opentwine.formats.fleet_file import parse_fleet
from opentwine.schemas.base import Spec
from support.manual import ROOT, blocks

REFERENCE = ROOT / "docs" / "files.md"


def whole_documents():
    texts = {
        str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
        for path in sorted(ROOT.glob("examples/**/*.y*ml"))
    }
    for page in sorted(
        [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
    ):
        for number, block in enumerate(blocks(page, "ya?ml"), start=1):
            texts[f"{page.relative_to(ROOT)}, block {number}"] = block
    # Leaves out fragments, other programs' settings, and Kubernetes files shown for comparison.
    return {
        name: text
        for name, text in texts.items()
        if re.search("(?m)^kind:", text) and not re.search("(?m)^apiVersion:", text)
    }


DOCUMENTS = whole_documents()


@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_document_in_the_examples_and_docs_validates(name):
    for document in read_documents(DOCUMENTS[name].encode(), name):
        assert parse_document(document.document()) == document


def test_the_fleet_files_in_the_reference_describe_the_same_host():
    [table] = blocks(REFERENCE, "csv")
    [listing] = [block for block in blocks(REFERENCE, "yaml") if block.startswith("hosts:")]
    [listed] = parse_fleet(listing.encode(), "fleet.yaml")
    assert parse_fleet(table.encode(), "fleet.csv")[0] == listed.model_copy(update={"gpus": 0})


def field_names(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        for name, field in annotation.model_fields.items():
            yield name
            yield from field_names(field.annotation)
    for member in get_args(annotation):
        yield from field_names(member)


def test_the_reference_names_every_field():
    code = " ".join(re.findall("`([^`\n]+)`", REFERENCE.read_text(encoding="utf-8")))
    fields = set(field_names(Document))
    assert {"max_surge", "keep_hosts"} <= fields
    assert fields - set(re.findall(r"\w+", code)) == set()
