"""The archives of `tw cp`."""

import io
import os
import tarfile

import pytest

from opentwine.formats.archive import CopyError, name_of, pack, unpack
from support.images import entry, folder, layer, link


def packed(source):
    archive, warnings = io.BytesIO(), []
    pack(str(source), archive, warnings.append)
    return archive.getvalue(), warnings


def copy(source, destination):
    archive, warnings = packed(source)
    unpack(io.BytesIO(archive), str(destination), name_of(str(source)))
    return warnings


def names_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.fixture
def places(tmp_path):
    """A folder `site` with one page, and an empty folder."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/page").write_text("new")
    (tmp_path / "out").mkdir()
    return tmp_path / "site", tmp_path / "out"


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [
        ("/page", "", ["page"]),
        ("/page", "/other", ["other"]),
        ("", "", ["site", "site/page"]),
        ("/", "/", ["site", "site/page"]),
        ("", "/other", ["other", "other/page"]),
        ("", "/other/", ["other", "other/page"]),
        ("/.", "", ["page"]),
    ],
)
def test_a_copy_goes_where_cp_would_put_it(places, source, destination, expected):
    site, out = places
    copy(f"{site}{source}", f"{out}{destination}")
    assert names_in(out) == expected


def test_modes_times_links_and_odd_names_are_kept_and_pipes_are_named(places):
    site, out = places
    odd = [os.fsdecode(b"caf\xe9"), "two\nlines", "é" * 120, "-rf"]
    for name in odd:
        (site / name).write_bytes(os.fsencode(name))
    (site / "page").chmod(0o4751)
    os.utime(site / "page", (1, 1_000_000))
    (site / "link").symlink_to("/etc/passwd")
    (site / "empty").mkdir()
    os.mkfifo(site / "pipe")
    assert copy(f"{site}/.", out) == [
        f"{site}/./pipe was left out: it is not a file, a folder or a link"
    ]
    assert names_in(out) == sorted([*odd, "page", "link", "empty"])
    assert [(out / name).read_bytes() for name in odd] == [*map(os.fsencode, odd)]
    page = (out / "page").stat()
    assert (page.st_mode & 0o7777, page.st_mtime) == (0o751, 1_000_000)
    assert os.readlink(out / "link") == "/etc/passwd"


def test_a_file_that_arrives_in_part_leaves_the_old_one(places):
    site, out = places
    (site / "page").write_bytes(bytes(100_000))
    (out / "page").write_text("old")
    with pytest.raises(CopyError, match="page: unexpected end of data"):
        unpack(io.BytesIO(packed(site / "page")[0][:50_000]), str(out), "page")
    assert (names_in(out), (out / "page").read_text()) == (["page"], "old")


@pytest.mark.parametrize(
    ("source", "destination", "error"),
    [
        ("missing", "", "missing: No such file or directory"),
        ("pipe", "", "pipe: it is not a file or a folder"),
        ("page", "missing/", "missing/: No such file or directory"),
        ("page", "missing/page", "missing/page: No such file or directory"),
        ("page", "pipe", "pipe: it exists, and is not a file"),
        (".", "pipe", "pipe: it exists, and is not a folder"),
    ],
)
def test_errors_name_the_path_and_the_cause(places, source, destination, error):
    site, out = places
    for each in places:
        os.mkfifo(each / "pipe")
    with pytest.raises(CopyError, match=error):
        copy(f"{site}/{source}", f"{out}/{destination}")
    assert names_in(out) == ["pipe"]


@pytest.mark.parametrize(
    "members",
    [
        [entry("./../../site/page", "bad")],
        [entry("page", "bad")],
        [link("./up", "../../site"), entry("./up/page", "bad")],
        [link("./up", "../../site"), folder("./up"), entry("./up/page", "bad")],
        [link("./up", "../../site/page"), entry("./up", "bad")],
        [entry("./up", kind=tarfile.LNKTYPE, linkname="../../site/page")],
        [entry("./null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3)],
    ],
)
def test_an_archive_cannot_write_outside_the_copy(places, members):
    site, out = places
    with pytest.raises(CopyError):
        unpack(io.BytesIO(layer(folder("."), *members)), str(out), "copy")
    assert (names_in(site), (site / "page").read_text()) == (["page"], "new")
    assert set(names_in(out)) <= {"copy", "copy/up"}
