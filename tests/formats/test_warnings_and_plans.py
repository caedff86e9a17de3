import pytest

from opentwine.cli.plans import describe_plan
from opentwine.formats.documents import parse_job
from opentwine.planning.diff import changed_fields
from opentwine.schemas.job_warnings import job_warnings
from opentwine.schemas.plan import Plan


def warnings(**fields):
    job = parse_job({"name": "a", "command": ["x"], "ports": {"http": "auto"}} | fields)
    return [each.message for each in job_warnings(job)]


def template(text):
    return {"files": {"f": {"text": text, "template": True}}}


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"env": {"A": "${host.adress}:80"}}, "did you mean ${host.address}?"),
        ({"args": ["${port.http}"]}, "did you mean ${ports.http}?"),
        ({"args": ["${ task.index }"]}, "did you mean ${task.index}?"),
        ({"health": {"command": ["${job.db.port.sql}"]}}, "did you mean ${jobs.db.ports.sql}?"),
        ({"args": ["${host.ip}"]}, "use one of ${host.name}, ${host.address}"),
        ({"args": ["{{ host.address }}"]}, "did you mean ${host.address}?"),
        ({"files": {"f": {"text": "{{ host.address }}"}}}, "set template: true"),
        (template("${host.address}"), "write {{ host.address }}"),
        (template("{{ hots.address }}"), "did you mean host.address?"),
        (template("{{ jobs['my-db'].adress }}"), "did you mean jobs.my-db.address?"),
        (template("{% if task.first %}{% endif %}"), "use one of index, replacement, joining"),
    ],
)
def test_a_near_miss_gets_a_warning_with_a_suggestion(fields, says):
    [message] = warnings(**fields)
    assert message.endswith(says)


@pytest.mark.parametrize(
    "fields",
    [
        {"args": ["${HOME} ${HOST%.*} ${HOST-a.b} ${server.port} ${host.address} {{.State.Pid}}"]},
        {"files": {"f": {"text": "${host.url} {{ $labels.instance }} {{ user.name }}"}}},
        template("{% for t in tasks %}{{ t.address }}{{ loop.index }}{% endfor %}"),
        template("{% set n = namespace(x=1) %}{% macro m(a) %}{{ a }}{% endmacro %}{{ m(n.x) }}"),
        template("{{ range(2) }}{{ host.name.upper() }}{{ jobs.db.tasks[0].ports.sql }}"),
        template("{% for name, port in ports.items() %}{{ name }}{% endfor %}"),
    ],
)
def test_other_programs_placeholders_and_a_templates_own_names_get_none(fields):
    assert warnings(**fields) == []


def shown(before, after):
    changes = changed_fields({"text": before}, {"text": after})
    return list(describe_plan(Plan(kind="job", name="a", action="update", changes=changes)))[1:]


def test_one_line_deep_in_a_text_is_shown_as_a_line_diff():
    text = "".join(f"line {number}\n" for number in range(500))
    assert [line.strip() for line in shown(text, text.replace("line 300", "changed"))] == [
        *("~ text:", "@@ -299,5 +299,5 @@", "line 298", "line 299"),
        *("-line 300", "+changed", "line 301", "line 302"),
    ]


@pytest.mark.parametrize(
    ("before", "after", "says"),
    [
        ("x" * 900 + "old", "x" * 900 + "new", 'xnew"'),
        (["sh", "-c", "a\n" * 200 + "old\n"], ["sh", "-c", "a\n" * 200 + "new\n"], "+new"),
        ("a\nb\n", "a\nb", "+b (no line break at the end)"),
        ("old\n" * 900, "new\n" * 900, "more lines (see --json)"),
    ],
)
def test_a_change_is_never_cut_off_silently(before, after, says):
    assert says in "\n".join(shown(before, after))
