"""Spin explores every state of each model, and again with each of the model's guards removed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not (shutil.which("spin") and shutil.which("gcc")), reason="needs spin and gcc"
)

HERE = Path(__file__).parent
MODELS = ("gate", "host")
GUARDS = [
    pytest.param(model, *found, id=f"{model}-{found[0]}")
    for model in MODELS
    for found in re.findall(
        r"#define (\w+) +\d+ +/\* (\w+) +(\S+\.py): (\w+) \*/", (HERE / f"{model}.pml").read_text()
    )
]


def explore(model, folder, *, without=None):
    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("spin", f"-DWITHOUT={without or 0}", "-a", HERE / f"{model}.pml")
    # A broken promise is found in less time than optimizing would take.
    run("gcc", "-O0" if without else "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c")
    # A short path is enough to break a promise. The proof needs every path, and -b makes one that
    # is longer than -m an error.
    return run("./pan", "-w21", *(["-m400"] if without else ["-m500000", "-b"]))


@pytest.mark.parametrize("model", MODELS)
def test_every_promise_holds_in_every_state(model, tmp_path):
    output = explore(model, tmp_path)
    assert "errors: 0" in output and "Search not completed" not in output, output
    # A step that can never run would prove nothing. The processes themselves never end.
    unreached = re.findall(r'\.pml:\d+, state \d+, "(.*)"', output)
    assert set(unreached) == {"-end-"}, output


@pytest.mark.parametrize(("model", "guard", "promise", "path", "function"), GUARDS)
def test_a_promise_breaks_without_each_guard(model, guard, promise, path, function, tmp_path):
    assert f"def {function}(" in (HERE.parents[1] / path).read_text(), "the code has moved"
    assert f"assertion violated {promise} " in explore(model, tmp_path, without=guard)


@pytest.mark.parametrize("model", MODELS)
def test_every_guard_is_listed_and_every_promise_needs_one(model):
    text = (HERE / f"{model}.pml").read_text()
    listed = [each.values for each in GUARDS if each.values[0] == model]
    used = re.findall(r"(?:unless_removed\(|WITHOUT [!=]= )(\w+)", text)
    assert set(used) == {guard for _, guard, *_ in listed}
    assert set(re.findall(r"promise\((\w+),", text)) == {each[2] for each in listed}
