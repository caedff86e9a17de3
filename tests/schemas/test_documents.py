import json

import pytest

from opentwine.formats.documents import (
    MAX_DOCUMENT_BYTES,
    MAX_DOCUMENTS,
    MAX_FILE_BYTES,
    parse_document,
    parse_job,
    read_documents,
)
from opentwine.schemas.errors import BadInput

JOB = "kind: job\nname: web\ncommand: [serve]\n"
JOB_JSON = {"kind": "job", "name": "web", "command": ["serve"]}


def read(text, filename="f.yaml"):
    return read_documents(text if isinstance(text, bytes) else text.encode(), filename)


def refusal(text, filename="f.yaml"):
    with pytest.raises(BadInput) as caught:
        read(text, filename)
    return str(caught.value)


@pytest.mark.parametrize(
    "typed", ["no", "True", "1.10", "0755", "9022:22", "1e3", "null", "~", "0x1F", "2030-01-01"]
)
def test_text_keeps_the_characters_that_were_typed(typed):
    [job] = read(JOB + f"args: [{typed}]\nenv:\n  A: {typed}\nfiles: {{a: {{text: {typed}}}}}")
    assert (job.args, job.env, job.files["a"].text) == ([typed], {"A": typed}, typed)
    assert type(job.env["A"]) is str


def test_json_numbers_keep_their_characters_and_escapes_are_decoded():
    text = r'{"kind": "job", "name": "a", "command": [1.10, 1e3, true, "\ud83d\ude00\/\"{"]}'
    assert read(text, "f.json")[0].command == ["1.10", "1e3", "true", '\U0001f600/"{']


@pytest.mark.parametrize("null", ["", "~", "null"])
def test_null_leaves_out_an_optional_field_or_a_section(null):
    assert read(JOB + f"image: {null}\nhealth: {null}\nenv: {null}\nupdate: {null}") == read(JOB)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_end_reads_like_a_clean_file(encoding, newline):
    text = JOB + "files:\n  a:\n    text: |\n      Zürich\n      two\n"
    [job] = read(text.replace("\n", newline).encode(encoding))
    assert job.files["a"].text == "Zürich\ntwo\n"


def test_latin_1_is_harmless_in_a_comment_and_refused_in_a_value():
    assert read(("# café\n" + JOB).encode("latin-1")) == read(JOB)
    message = refusal((JOB + "env: {A: café}").encode("latin-1"))
    assert message.startswith("f.yaml:4: ") and "save the file as UTF-8" in message


@pytest.mark.parametrize("value", ["é", "naïve €5", "東京", "µ°±½", "\ufffd", "%$#@!{}[]"])
@pytest.mark.parametrize("comment", ["", "#\n", "#" * 80 + "\n", "# coding: latin-1\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_short_file_of_symbols_is_not_mistaken_for_another_encoding(encoding, comment, value):
    for padding in ("", " "):
        [job] = read(f"{comment}{JOB}env: {{A: '{value}'}}{padding}".encode(encoding))
        assert job.env == {"A": value}


PAIR = [JOB_JSON, {"kind": "profile", "name": "web"}]


@pytest.mark.parametrize(
    "text",
    [
        f"---\n# nothing\n---\n{JOB}---\n---\nkind:\tprofile\t\nname: web\n...\n",
        f"\ufeff{JOB}---\n\ufeffkind: profile\nname: web\n",
        json.dumps(PAIR, indent="\t"),
        "\n".join(map(json.dumps, PAIR)),
        "\n---\n".join(map(json.dumps, PAIR)),
    ],
)
def test_several_documents_are_read_in_order(text):
    assert read(text) == [parse_document(document) for document in PAIR]


def test_anchors_and_merges_work_and_a_key_of_its_own_wins():
    first, second = read(
        "- &base {kind: job, name: a, command: [x], count: 2, env: &env {A: 1, B: 2}}\n"
        "- {name: b, <<: *base, env: {<<: [{A: 3}, *env], C: 4}}\n"
    )
    assert first.env == {"A": "1", "B": "2"}
    assert (second.name, second.count, second.env) == ("b", 2, {"A": "3", "B": "2", "C": "4"})


def test_an_anchor_serves_the_documents_after_it():
    first, second = read(JOB + "env: &env {A: 1}\n---\n{kind: job, name: b, image: b, env: *env}")
    assert first.env == second.env == {"A": "1"}


@pytest.mark.parametrize(
    ("more", "line", "words"),
    [
        ("cuont: 3", 4, "cuont: is not a field: did you mean count?"),
        ("replicas: 3", 4, "did you mean count?"),
        ("memory: 1Gi", 4, "it belongs under resources"),
        ("update:\n  maxUnavailable: 1", 5, "did you mean max_unavailable?"),
        ("resources: {cpu:2}", 4, "a colon and a space"),
        ("resources:\n  cpu: 1\n  memory: 256m", 6, "resources.memory: the unit of '256m'"),
        ("count: 1\ncount: 2", 5, "count: is already set on line 4"),
        ("count:", 4, "count: has no value"),
        ("count: true", 4, "must be a whole number, not 'true'"),
        ("count: 100001", 4, "must be at most 100,000"),
        ("type: bacth", 4, "did you mean batch?"),
        ("args: a b", 4, "must be a list"),
        ("args:\n- a\n- ${ports.x}", 6, "args[1]: 'x' is not among the job's ports"),
        ("env:\n\tA: b", 5, "indent with spaces, not tabs"),
        ("env:\n\u00a0\u00a0A: b", 5, "no-break"),
        ("env:\n  A: \u201cb\u201d", 5, "curly quotes"),
        ("count:\u00a02\ngang: no", 4, "no-break"),
        ("env:\n  A: !secret", 5, "YAML tag"),
        ("env:\n  A: &secret", 5, "YAML anchor"),
        ("env:\n  A: *secret", 5, "has no &anchor"),
        ("env: &a {A: *a}", 4, "has no &anchor"),
        ("env:\n  A: {{ x }}", 5, "in quotes"),
        ("env: {A: ${task.index}}", 4, "in quotes"),
        ('env: {A: "a\\0"}', 4, "NUL"),
        ("env: {A: é\x1b}", 4, "control character '\\x1b'"),
        ("args: [a, b\ncount: 2\ngang: no", 4, "not valid YAML"),
        ('user: "a\ncount: 2\n', 4, "not valid YAML"),
        ("---\n" + JOB, 6, "the job web is already defined on line 2"),
        ("---\nkind: Job", 5, "did you mean job?"),
        ("---\nname: a", 5, "kind: is required"),
        ("---\nhello", 5, "a document is a mapping"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_cause(more, line, words):
    first = refusal(JOB + more).splitlines()[0]
    assert first.startswith(f"f.yaml:{line}: ") and words in first


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ('{"kind": "profile",\n"name": "a",\n"name": "b"}', "f.json:3: name: is already set"),
        ('{"kind": "profile",\n"name": "a",\n}', "f.json:3: not valid JSON"),
        ('[\n{"kind": "profile",\n\n"name": "A"}]', "f.json:4: name: 'A' is not a name"),
        ('{"kind": "profile", "name": null}', "f.json:1: name: has no value"),
        ('// a note\n{"kind": "profile"}', "f.json:1: not valid JSON"),
        ("```json\n{}\n```", "f.json:1: not valid JSON: expecting value; remove the Markdown"),
        ("", "f.json:1: there is no document"),
    ],
)
def test_a_mistake_in_json_is_named_with_its_line(text, start):
    assert refusal(text, "f.json").startswith(start)


def test_the_suggested_name_keeps_letters_that_had_accents():
    assert refusal("kind: profile\nname: Crème Brûlée").endswith("such as creme-brulee")


def test_every_mistake_is_listed_in_the_order_of_the_file():
    lines = refusal(JOB + "count: x\nbogus: 1\n---\nkind: profile\n").splitlines()
    assert [line.split(": ")[:2] for line in lines] == [
        ["f.yaml:4", "count"],
        ["f.yaml:5", "bogus"],
        ["f.yaml:7", "name"],
    ]


def test_a_misspelt_key_is_not_also_reported_as_missing():
    assert refusal("kind: job\nname: a\ncomand: [x]").count("\n") == 0


def test_the_list_of_mistakes_is_cut_short():
    lines = refusal(JOB + "".join(f"key{n}: 1\n" for n in range(5000))).splitlines()
    assert len(lines) == 21 and "more problems" in lines[-1]


def alias_bomb(seed):
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))
    return f"a0: &a0 {seed}\n" + "\n".join(levels)


OVERSIZED = {
    "file": ("#" * (MAX_FILE_BYTES + 1), "limit of 4 MiB"),
    "document": (JOB + f"files: {{a: {{text: {'x' * MAX_DOCUMENT_BYTES}}}}}", "512 KiB"),
    "escaped document": (JOB + f"files: {{a: {{text: {'é' * 100_000}}}}}", "512 KiB"),
    "count": ("---\nkind: profile\n" * (MAX_DOCUMENTS + 1), "1,000 documents"),
    "yaml nesting": ("a: " + "[" * 1_000_000, "32 levels"),
    "json nesting": ("[" * 500_000 + "]" * 500_000, "32 levels"),
    "aliased nesting": (f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "32 levels"),
    "aliased values": (alias_bomb("x"), "aliases expanded"),
    "aliased text": (alias_bomb("x" * 100_000), "aliases expanded"),
}


@pytest.mark.parametrize("what", OVERSIZED)
def test_what_passes_a_limit_is_refused_with_the_limit(what):
    text, words = OVERSIZED[what]
    assert words in refusal(text)


def test_decoded_json_takes_numbers_for_text_and_null_for_left_out():
    job = parse_job({"name": "a", "command": ["x", 80], "env": {"A": True}, "health": None})
    assert (job.command, job.env, job.health) == (["x", "80"], {"A": "true"}, None)


def endless():
    value = dict(JOB_JSON)
    value["env"] = value
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "must be a mapping"),
        ({"kind": "profile", "name": "a"}, "only a job"),
        (JOB_JSON | {"count": True}, "count: must be a whole number"),
        (JOB_JSON | {"name": None}, "name: has no value"),
        (JOB_JSON | {"resources": {"gpu": float("nan")}}, "resources.gpu: must be a number"),
        (JOB_JSON | {"args": [b"x"]}, "not JSON"),
        (JOB_JSON | {"\ud800": 1}, "\\ud800"),
        (endless(), "32 levels"),
    ],
)
def test_decoded_json_that_is_no_job_is_refused(value, words):
    with pytest.raises(BadInput) as caught:
        parse_job(value)
    assert words in str(caught.value)
