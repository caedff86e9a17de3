"""Which names a private task has, and what its name files say."""

from opentwine.host.network.directory import NameBook
from opentwine.host.network.name_files import NameFiles
from opentwine.schemas.messages.agent_api import Member, NamedJob, NamesUpdate


def job(name, *, count=1, placed=(0,), aliases=()):
    members = [Member(index=i, address=f"{name}.{i}", ports=[], healthy=True) for i in placed]
    return NamedJob(job=name, version="1", aliases=[*aliases], count=count, members=members)


def updated(book, *jobs, removed=()):
    book.update(NamesUpdate(entitlement="a", private=False, changed=[*jobs], removed=[*removed]))
    return {name: [each.address for each in members] for name, members in book.names().items()}


def test_a_member_has_a_name_before_it_is_placed_and_so_does_a_surge_task():
    names = updated(NameBook(), job("db", count=2, placed=(0, 2)))
    assert names == {"db": ["db.0", "db.2"], "db-0": ["db.0"], "db-1": [], "db-2": ["db.2"]}


def test_a_job_s_own_name_wins_over_an_alias_and_over_a_member():
    names = updated(NameBook(), job("a", aliases=["db"]), job("db"), job("db-0"), job("localhost"))
    assert (names["db"], names["db-0"]) == (["db.0"], ["db-0.0"])
    assert "localhost" not in names


def test_no_address_is_ever_given_to_another_name():
    book = NameBook()
    updated(book, job("old"))
    first = dict(book.addresses)

    assert "old" not in updated(book, job("new"), removed=["old"])
    book = NameBook.model_validate_json(book.model_dump_json())
    updated(book, job("old"))

    assert first.items() < book.addresses.items()
    assert len(set(book.addresses.values())) == 4


def test_the_host_s_names_are_kept_except_those_that_a_job_has():
    host = NameFiles("127.0.0.1\tlocalhost\n10.0.0.1 DB mail # office\n10.0.0.2 db\n\n", "")
    lines = host.task_hosts({"db": "240.0.0.1"}).splitlines()
    assert lines == ["127.0.0.1 localhost", "240.0.0.1 db", "10.0.0.1 mail"]


def test_name_servers_keep_their_order_and_those_on_loopback_get_an_address_that_leads_there():
    text = "search corp\nnameserver 127.0.1.1\nnameserver fe80::1%eth0\nnameserver 10.0.0.9"
    files = NameFiles("", text)
    assert files.task_resolv_conf() == "nameserver 242.0.1.1\nnameserver 10.0.0.9\nsearch corp\n"
    assert files.name_servers()["242.0.1.1"] == "127.0.1.1"
    assert NameFiles("", "").name_servers() == {"242.0.0.1": "127.0.0.1"}
