"""Logs keep their lines and characters whole, and keep the runs of an attempt apart."""

import base64
import contextlib
import random

import pytest

from opentwine.cli.logs import _Lines
from opentwine.host.driver import LOG_NAME
from opentwine.host.errors import SetupError
from opentwine.host.logs import LogReader, mark_end_of_run
from opentwine.host.monitor import LogWriter
from opentwine.schemas.task import Logs
from opentwine.schemas.views.output import Output
from support.images import busybox_image, needs_containers
from support.waiting import wait_until

LIMITS = Logs(max_size="4Ki", max_files=100)


def write(folder, *records):
    with contextlib.closing(LogWriter(str(folder / LOG_NAME), 4096, 100)) as log:
        for stream, data in records:
            log.write(stream, data)


def read(folder, tail=None, previous=False):
    with contextlib.closing(LogReader(folder)) as reader:
        reader.skip_to_last(tail, previous)
        return [piece for pieces in iter(reader.read, []) for piece in pieces]


def text_of(pieces):
    return "".join("|" if source == "mark" else data.decode() for source, data in pieces)


@pytest.mark.parametrize("seed", range(10))
def test_lines_stay_whole_when_the_streams_interrupt_each_other(tmp_path, seed):
    chance = random.Random(seed)
    lines = {
        stream: [f"{stream}{n}{'€' * chance.choice([0, 9, 400])}\n".encode() for n in range(20)]
        for stream in ("stdout", "stderr")
    }
    left = {stream: b"".join(lines[stream]) for stream in lines}
    while streams := [stream for stream in left if left[stream]]:
        stream, size = chance.choice(streams), chance.randint(1, 500)
        write(tmp_path, (stream.encode(), left[stream][:size]))
        left[stream] = left[stream][size:]
    everything = read(tmp_path)
    assert {s: [data for source, data in everything if source == s] for s in lines} == lines
    for tail in range(1, 42):
        assert read(tmp_path, tail) == everything[-tail:]


def test_a_follower_gets_an_unfinished_line_but_no_unfinished_character(tmp_path):
    write(tmp_path, (b"stdout", "5 €".encode()[:-1]))
    with contextlib.closing(LogReader(tmp_path)) as reader:
        assert reader.read() + reader.read() == [("stdout", b"5 ")]
        write(tmp_path, (b"stdout", b"\xac \xe2"))
        assert reader.read() == [("stdout", "€ ".encode())]
        assert reader.finish() == [("stdout", b"\xe2")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "a\n|b\nc\n|d\n"),
        ({"tail": 0}, ""),
        ({"tail": 1}, "d\n"),
        ({"tail": 2}, "c\n|d\n"),
        ({"previous": True}, "b\nc\n"),
        ({"previous": True, "tail": 1}, "c\n"),
        ({"previous": True, "tail": 9}, "b\nc\n"),
    ],
)
def test_marks_keep_runs_apart(tmp_path, options, expected):
    for output in (b"a\n", b"b\nc"):
        write(tmp_path, (b"stdout", output))
        mark_end_of_run(tmp_path / LOG_NAME, LIMITS, "It exited\nwith code 1.")
    write(tmp_path, (b"stdout", b"d\n"))
    assert text_of(read(tmp_path, **options)) == expected


def test_a_log_without_a_mark_has_no_previous_run(tmp_path):
    write(tmp_path, (b"stdout", b"a\n"))
    with pytest.raises(SetupError, match="no earlier run"):
        read(tmp_path, previous=True)


def test_a_record_that_was_cut_short_damages_neither_a_tail_nor_the_next_run(tmp_path):
    write(tmp_path, (b"stdout", b"a\n"))
    with (tmp_path / LOG_NAME).open("ab") as log:
        log.write(b"time stdout F b")
    assert read(tmp_path, tail=0) == []
    mark_end_of_run(tmp_path / LOG_NAME, LIMITS, "It ended.")
    write(tmp_path, (b"stdout", b"c\n"))
    assert text_of(read(tmp_path)) == "a\nb\n|c\n"


def test_a_rotation_under_way_hides_no_older_file(tmp_path):
    for name in (f"{LOG_NAME}.2", LOG_NAME):
        (tmp_path / name).write_text(f"time stdout F {name}\n")
    assert text_of(read(tmp_path)).split() == [f"{LOG_NAME}.2", LOG_NAME]


def test_marks_alone_do_not_grow_a_log_beyond_its_limits(tmp_path):
    for _ in range(100):
        mark_end_of_run(tmp_path / LOG_NAME, Logs(max_size="1Ki", max_files=2), "It exited.")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2 * 1030


@pytest.mark.parametrize("character", ["a", "é", "€", "😀"])
def test_tw_splits_an_endless_line_between_characters_and_says_so(character):
    data, lines, found = (character * 1_500_000 + "\n").encode(), _Lines(), []
    for start in range(0, len(data), 65_537):
        piece = Output(task=0, attempt=1, data=base64.b64encode(data[start : start + 65_537]))
        found += lines.of(piece)
    assert "".join(line.decode() for _, line, _ in found) == character * 1_500_000
    assert [continues for _, _, continues in found] == [True] * (len(found) - 1) + [False]
    assert len(found) > 1


@pytest.mark.parametrize("driver", ["process", pytest.param("container", marks=needs_containers())])
def test_previous_is_the_run_that_crashed_last(agent, tmp_path, driver):
    script = """
        echo >> ${volumes.data}/runs; n=$(wc -l < ${volumes.data}/runs)
        printf "run $n"; test $n = 3 && exec sleep 600; exit $n
    """
    image = {"image": busybox_image(tmp_path).name} if driver == "container" else {}
    task = agent.run(script, volumes={"data": {"path": "/data"}}, stop={"timeout": "0s"}, **image)
    wait_until(task.logs, holds=lambda text: text == "run 1\nrun 2\nrun 3")
    marks = task.ask("logs").finish().marks()
    assert [mark.partition(" ")[2] for mark in marks] == [
        f"It exited with code {code}." for code in (1, 2)
    ]
    assert task.logs(previous=True, follow=True) == "run 2\n"
    task.tear_down()
