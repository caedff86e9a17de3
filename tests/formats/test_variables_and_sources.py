import os

import pytest

from opentwine.cli.documents import Documents
from opentwine.formats.documents import parse_document
from opentwine.schemas.errors import BadInput

VARIABLES = "kind: variables\nname: shop\ndefaults: {env: staging, tag: 1.10, replicas: 2}\n---\n"
JOB = "kind: job\nname: web\ncommand: [serve]\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files, *paths, var=(), var_files=()):
        files = {"job.yaml": files} if isinstance(files, str) else files
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Documents(paths or [next(iter(files))], var, var_files, strict=False).all

    return run


def refusal(read, *args, **options):
    with pytest.raises(BadInput) as caught:
        read(*args, **options)
    return str(caught.value)


def test_an_option_wins_over_a_file_which_wins_over_a_default(read):
    job = "kind: job\nname: web-${var.env}\ncount: ${var.replicas}\nimage: shop:${var.tag}"
    files = {"job.yaml": VARIABLES + job, "a.yaml": "env: a\nreplicas: 5", "b.yaml": "env: b"}
    [web] = read(files, var=["replicas=7"], var_files=["a.yaml", "b.yaml"])
    assert (web.name, web.count, web.image) == ("web-b", 7, "shop:1.10")


@pytest.mark.parametrize(
    "text",
    [
        '{"tag": 2.40}',
        "# Production\ntag: 2.40",
        "# Production\r\nexport tag='2.40'\r\n",
        "kind: variables\ndefaults: {tag: 2.40}",
    ],
)
def test_a_variables_file_is_yaml_json_or_assignments(read, text):
    files = {"job.yaml": VARIABLES + JOB + "env: {TAG: '${var.tag}'}", "values": text}
    assert read(files, var_files=["values"])[0].env == {"TAG": "2.40"}


@pytest.mark.parametrize("value", ["x\ncount: 9", "[a, b]", "null", "", "${var.tag}", "*a", "a=b"])
def test_a_value_stays_text_and_cannot_change_the_structure(read, value):
    [web] = read(VARIABLES + JOB + "env:\n  A: ${var.env}", var=[f"env={value}"])
    assert (web.env, web.count) == ({"A": value}, 1)


def test_a_default_may_use_those_above_it_and_two_dollars_escape(read):
    declared = "kind: variables\ndefaults:\n  env: a\n  host: ${var.env}.example.com\n---\n"
    [web] = read(declared + JOB + "args: ['${var.host}', '$${var.host} $$ ${HOME}']", var=["env=b"])
    assert web.args == ["b.example.com", "${var.host} $$ ${HOME}"]


def test_a_file_without_the_document_is_read_as_before_even_beside_one_that_has_it(read, capsys):
    files = {
        "a.yaml": VARIABLES + JOB,
        "b.yaml": JOB.replace("web", "b") + "user: ~\nargs:\n- ${var.env}",
    }
    assert read(files, ".", var=["env=x"])[1].args == ["${var.env}"]
    assert "b.yaml:6: args[0]: '${var.env}' stays as typed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (VARIABLES + JOB + "count: ${var.size}", "8: count: the variable size has no value: pass"),
        (
            VARIABLES + JOB + "count: ${var.replica}",
            "8: count: the variable replica has no value: did",
        ),
        (
            "kind: variables\ndefaults: {n: }\n---\n" + JOB + "count: ${var.n}",
            "7: count: the variable n",
        ),
        (VARIABLES + JOB + "count: ${var.env}", "8: count: must be a whole number, not 'staging'"),
        (VARIABLES + JOB + "count: ${var.replicas", "8: count: '${var.replicas' is not a variable"),
        (
            VARIABLES + JOB + "env:\n  ${var.env}: x",
            "9: env.${var.env}: a variable can be used in a",
        ),
        ("kind: variables\ndefaults: {a: [1]}\n---\n" + JOB, "2: defaults.a: must be text"),
        ("kind: variables\ndefault: {a: 1}\n---\n" + JOB, "2: default: is not a field: did you"),
        (VARIABLES + VARIABLES + JOB, "7: defaults.env: is declared twice"),
        (VARIABLES, "1: variables apply only to their own file"),
    ],
)
def test_a_mistake_with_variables_is_refused_with_file_and_line(read, text, says):
    assert f"job.yaml:{says}" in refusal(read, text)


def test_defaults_that_multiply_each_other_are_refused(read):
    lines = "".join(f"  v{n + 1}: ${{var.v{n}}}${{var.v{n}}}\n" for n in range(60))
    assert "too large" in refusal(read, f"kind: variables\ndefaults:\n  v0: x\n{lines}---\n{JOB}")


def test_a_misspelt_option_is_refused_and_a_misspelt_line_in_a_file_is_a_warning(read, capsys):
    assert "did you mean replicas?" in refusal(read, VARIABLES + JOB, var=["replica=9"])
    read({"job.yaml": VARIABLES + JOB, "v.yaml": "env: a\nreplica: 9"}, var_files=["v.yaml"])
    assert "warning: v.yaml:2: replica: no file has this variable" in capsys.readouterr().err


def test_a_source_is_read_exactly_from_beside_the_job_file(read):
    text = "\ufeff[a]\r\n\tb = ${var.env} \r\n"
    job = VARIABLES + JOB + "files: {a.ini: {source: 'conf/${var.env}.ini', mode: '0600'}}"
    [web] = read({"shop/job.yaml": job, "shop/conf/staging.ini": text})
    assert web.document()["files"] == {"a.ini": {"text": text, "template": False, "mode": "0600"}}


def test_a_folder_gives_all_its_files_and_keeps_programs_executable(read, tmp_path):
    (tmp_path / "conf/bin").mkdir(parents=True)
    (tmp_path / "conf/bin/run").touch(0o700)
    job = JOB + "files: {etc/: {source: conf, template: true}}"
    [web] = read({"job.yaml": job, "conf/a": "{{ host.name }}"})
    found = {path: (file.mode, file.template) for path, file in web.files.items()}
    assert found == {"etc/a": ("0644", True), "etc/bin/run": ("0755", True)}


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ("source: absent", "absent cannot be read: No such file"),
        ("source: binary", "binary is not UTF-8 text"),
        ("source: large", "large is too large for a job file"),
        ("source: empty", "the folder empty has no files"),
        ("source: pipe", "pipe is neither a file nor a folder"),
        ("source: loop", "cannot be read: Too many levels of symbolic links"),
        ("source: binary, text: x", "cannot go with text"),
        ("source: [a]", "must be the path"),
        ("sorce: a", "did you mean source?"),
        ("source: bad, template: true", "line 2 of the template"),
    ],
)
def test_a_source_that_cannot_be_used_is_refused_with_its_line(read, tmp_path, fields, says):
    os.mkdir("empty"), os.mkfifo("pipe"), os.mkdir("loop"), os.symlink(".", "loop/again")
    others = {"binary": b"\xff", "large": "x" * 600_000, "bad": "\n{{"}
    message = refusal(read, {"job.yaml": JOB + f"files:\n  a: {{{fields}}}", **others})
    assert message.startswith("job.yaml:5: files.a.") and says in message


def test_the_server_reads_no_source():
    job = {"kind": "job", "name": "a", "command": ["x"], "files": {"a": {"source": __file__}}}
    with pytest.raises(BadInput, match="only `tw` reads a source"):
        parse_document(job)


def test_a_folder_stands_for_its_documents_but_not_their_sources_or_variables(read):
    files = {
        "shop/b.yml": VARIABLES + JOB + "files: {p: {source: prometheus.yml}}",
        "shop/a.json": '{"kind": "entitlement", "name": "shop"}',
        "shop/prometheus.yml": "scrape_configs: []",
        "shop/production.yaml": "env: production",
        "shop/README.md": "Notes",
        "shop/.hidden.yaml": "{",
        "shop/below/c.yaml": "{",
    }
    documents = read(files, "shop", "./shop/b.yml", var_files=["shop/production.yaml"])
    assert [each.name for each in documents] == ["shop", "web"]
    assert "shop/production.yaml:1: kind: is required" in refusal(read, files, "shop")
    assert "there is no .yaml" in refusal(read, {"none/a.txt": ""}, "none")
