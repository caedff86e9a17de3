"""Whatever a parser is given, it raises BadInput or returns something that survives storage."""

import json
import os
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opentwine.formats.documents import parse_document, read_documents
from opentwine.formats.fleet_file import parse_fleet
from opentwine.schemas import units
from opentwine.schemas.errors import BadInput
from opentwine.schemas.inventory import HostFacts

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "300")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

CATALOGUE = (Path(__file__).parents[2] / "examples" / "fields.yaml").read_bytes()
DOCUMENTS = [document.document() for document in read_documents(CATALOGUE, "fields.yaml")]
FILES = [*CATALOGUE.split(b"---\n"), *(json.dumps(d, indent=1).encode() for d in DOCUMENTS)]
FLEETS = [
    b'name,dc,cpu,memory,watts,labels,x\na,e,1.5,64Gi,300,"a=b,c=d",y\nb,w,"1,024",1Ti,,,\n',
    b"sep=;\nname;memory_gib;gpus\na;1,5;2\n",
    b"hosts:\n- &a {name: a, cpu: 2, labels: {a: b}}\n- <<: *a\n  name: b\n",
    b'[{"name": "a", "disk": "1Ti", "tags": ["a=b"]}]',
]
WORDS = [
    *"{}[]:,;#&*!|>'\"%@\\\t\n\r -.0\x00\x85\u2028\ufeff\u201c\u0663\u00b2",
    *["", "null", "~", "<<: ", "&a ", "*a", "---\n", "? ", "!!binary ", "!%ff ", "%YAML 9.9\n"],
    *["\\ud800", "\\U99999999", "1e99", "1e999", "nan", "9" * 5000, "0.0001", "0%", "1.5", "auto"],
    *["1ms", "1.5Ki", "2030-01-01T00:00:00.5+01:00", "0001-01-01T00:00+10:00", "/a", "sigint"],
    *["${ports.http}", "{{ jobs.a }}", "{{ 1" + "0" * 5000 + " }}", "{% if", "{{ '\\N{' }}"],
]
words = st.sampled_from(WORDS)
texts = words | st.text(st.characters(), max_size=8) | st.just("\ud800")
values = st.recursive(
    texts | st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, samples):
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        insert = draw(words.map(str.encode) | st.binary(max_size=3))
        data = data[:at] + insert + data[at + draw(st.integers(0, 6)) :]
    return data


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def changed_documents(draw):
    document = json.loads(json.dumps(draw(st.sampled_from(DOCUMENTS))))
    spots = list(places(document))
    holder, key = spots[draw(st.integers(0, len(spots) - 1))]
    if isinstance(holder, dict) and draw(st.integers(0, 4)) == 4:
        holder[draw(texts)] = holder.pop(key)
    else:
        holder[key] = draw(values)
    return document


def accepted(parse, *arguments):
    try:
        return parse(*arguments)
    except BadInput as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        assert str(error)
        return None


def assert_survives_storage(document):
    stored = json.loads(json.dumps(document.document(), allow_nan=False))
    assert parse_document(stored) == document
    assert type(document).model_validate_json(document.model_dump_json()) == document


@fuzz
@given(damaged(FILES), st.sampled_from(["f.yaml", "f.json"]))
def test_a_damaged_file_is_read_or_refused(data, filename):
    for document in accepted(read_documents, data, filename) or ():
        assert_survives_storage(document)


@fuzz
@given(changed_documents() | values)
def test_any_json_is_read_or_refused(value):
    if document := accepted(parse_document, value):
        assert_survives_storage(document)


@fuzz
@given(damaged(FLEETS), st.sampled_from(["f", "f.csv", "f.yaml"]))
def test_a_damaged_fleet_file_is_read_or_refused(data, filename):
    for host in accepted(parse_fleet, data, filename) or ():
        assert HostFacts.model_validate_json(host.model_dump_json()) == host


@fuzz
@given(st.integers(0, 2**60), st.integers(0, 10**11), st.integers(0, 2 * 10**9))
def test_any_size_duration_and_cpu_reads_back_exactly(size, milliseconds, milli):
    assert units.parse_bytes(units.format_bytes(size)) == size
    assert units.parse_duration(units.format_duration(milliseconds / 1000)) == milliseconds / 1000
    assert units.parse_cores(units.parse_cores(f"{milli}m")) == milli / 1000
