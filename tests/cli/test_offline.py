"""`tw` without a server."""

import json
import subprocess
import sys

import pytest
import typer

from opentwine.cli import main
from opentwine.cli.output import printable
from support.stack import TW, clean_environment

JOB = "kind: job\nname: web\ncommand: [sleep, '1']\n"


@pytest.fixture
def tw(tmp_path):
    def run(*args, input="", **env):
        homes = dict.fromkeys(["XDG_STATE_HOME", "XDG_CONFIG_HOME"], str(tmp_path))
        env = clean_environment() | homes | env
        options = {"capture_output": True, "text": True, "cwd": tmp_path}
        return subprocess.run([TW, *args], env=env, input=input, **options)

    return run


def test_validate_needs_no_server(tw):
    done = tw("validate", "-", input=JOB)
    assert (done.returncode, done.stdout) == (0, "job web: valid\n")


@pytest.mark.parametrize(
    ("args", "env", "code", "says"),
    [
        (["apply", "-"], {}, 2, "<stdin>:4: cuont"),
        (["validate", "missing.yaml"], {}, 2, "missing.yaml: cannot be read"),
        (["job", "wait", "web", "--timeout", "soon"], {}, 2, "soon"),
        (["jbo"], {}, 2, "Did you mean 'job'"),
        (["job", "list"], {}, 1, "set TW_URL and TW_TOKEN, or start `tw dev`"),
        (["job", "list"], {"TW_URL": "tw:7700", "TW_TOKEN": "t"}, 2, "not a server's address"),
        (["migrate"], {}, 2, "TW_DATABASE_URL"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_exit_code(tw, args, env, code, says):
    done = tw(*args, input=JOB + "cuont: 2\n", **env)
    assert (done.returncode, done.stdout) == (code, "")
    assert says in done.stderr and "Traceback" not in done.stderr


def test_the_dev_stacks_token_goes_to_no_other_server(tw, tmp_path, claims):
    (folder := tmp_path / "opentwine/dev").mkdir(parents=True)
    dev, other = (f"http://127.0.0.1:{claims.port()}" for _ in range(2))
    (folder / "env").write_text(f"TW_URL={dev}\nTW_TOKEN=precious\n")
    assert f"cannot reach {dev}" in tw("job", "list").stderr
    assert "there is no token" in tw("job", "list", TW_URL=other).stderr


def test_the_shell_completes_commands(tw):
    done = tw(_TW_COMPLETE="complete_bash", COMP_WORDS="tw job re", COMP_CWORD="2")
    assert {"restart", "revert", "replace", "resume"} <= set(done.stdout.split())


def test_every_commands_help_has_an_example():
    root = typer.main.get_command(main.app)
    pending, lacking = [(name, root.get_command(None, name)) for name in main.COMMANDS], []
    while pending:
        name, command = pending.pop()
        children = getattr(command, "commands", {})
        pending += [(f"{name} {child}", each) for child, each in children.items()]
        if not children and f"tw {name}" not in command.help:
            lacking.append(name)
    assert lacking == []


def test_a_command_that_only_talks_to_the_api_loads_nothing_heavy():
    script = (
        "import sys, opentwine.cli.main as m; [m._load(name) for name in m.COMMANDS]; "
        "import opentwine.sdk.client.jobs; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "httpx" in loaded
    assert not loaded & {"temporalio", "sqlalchemy", "fastapi", "numpy", "jinja2"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[2Jgone\r", r"\x1b[2Jgone\r"),
        ("\x9b0m\u202e", r"\x9b0m\u202e"),
        ("two\nlines", r"two\nlines"),
        ("[bold]žluť :smile:[/]", "[bold]žluť :smile:[/]"),
    ],
)
def test_control_characters_are_shown_as_text(text, shown):
    assert printable(text) == shown


def test_a_warning_names_its_line_and_fails_only_a_strict_run(tw):
    text = JOB + "env:\n  BIND: ${host.adress}\n"
    lenient, strict = (
        tw("validate", "-", "--json", input=text),
        tw("apply", "-", "--strict", input=text),
    )
    assert (lenient.returncode, strict.returncode, strict.stdout) == (0, 2, "")
    assert json.loads(lenient.stdout)[0]["warnings"][0]["field"] == ["env", "BIND"]
    for done in (lenient, strict):
        assert done.stderr.startswith("warning: <stdin>:5: env.BIND: '${host.adress}' stays")


def test_an_import_prints_jobs_that_validate_and_its_notes_apart(tw):
    compose = "services: {web: {build: ., tty: true}}"
    refused = tw("import", "compose", "-", input=compose)
    assert (refused.returncode, refused.stdout) == (2, "") and "--image web=" in refused.stderr
    done = tw("import", "compose", "-", "--image", "web=web:1", "--prefix", "shop", input=compose)
    assert "services.web.tty: is not carried over" in done.stderr
    assert tw("validate", "-", "--strict", input=done.stdout).stdout == "job shop-web: valid\n"
