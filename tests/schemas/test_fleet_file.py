import json
from decimal import Decimal

import pytest

from opentwine.formats.fleet_file import parse_fleet, read_fleet
from opentwine.formats.tabular import parse_number
from opentwine.schemas.errors import BadInput
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.units import GIB

CSV = "name,datacenter,cpu,memory,nic\na,Zürich,1.5,64Gi,25g\nb,west,1024,2Ti,\n"
HOSTS = [
    HostFacts(
        name="a", datacenter="Zürich", cpu_milli=1500, memory=64 * GIB, labels={"nic": "25g"}
    ),
    HostFacts(name="b", datacenter="west", cpu_milli=1_024_000, memory=2048 * GIB),
]
RECORDS = [
    {"name": "a", "dc": "Zürich", "cores": 1.5, "memory_gib": 64, "labels": {"nic": "25g"}},
    {"name": "b", "dc": "west", "cpu_milli": 1_024_000, "memory": 2048 * GIB, "rack": None},
]
SAVED = {
    "clean.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "mixed.csv": "# café\n".encode("cp1252") + CSV.encode(),
    "mac.csv": CSV.replace("\n", "\r").replace("ü", "u\u0308"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "german.csv": CSV.replace(",", ";").replace("1.5", "1,5").replace("1024", "1.024"),
    "grouped.csv": CSV.replace("1024", '"1,024"'),
    "declared.csv": "sep=|\n" + CSV.replace(",", "|"),
    "titled.csv": "Host,,,,\nexported; today\n\n" + CSV + ",,,,\n# end\nTotal,,1025.5,,\n",
    "joined.csv": CSV.replace("b,west", CSV.splitlines()[0] + "\nb,west"),
    "short.csv": CSV.replace("2Ti,", "2Ti"),
    "padded.csv": CSV.replace("west", ' "west" ').replace(",", " , "),
    "headers.csv": "Host Name,Data Center,Cores,RAM (GiB),NIC\n"
    "A,Zürich,1.5,64,25g\nb,west,1024,2048",
    "list.json": json.dumps(RECORDS, indent="\t"),
    "wrapped": json.dumps({"hosts": RECORDS}),
    "merged.yaml": "hosts:\n- &a {name: a, dc: Zürich, cpu: 1.500, ram: 64Gi, tags: [nic=25g]}\n"
    "- {<<: *a, name: b, dc: west, cpu: 1024, ram: 2 TiB, tags: ~}",
}


def parse(text, filename="f.csv"):
    return parse_fleet(text if isinstance(text, bytes) else text.encode(), filename)


@pytest.mark.parametrize("filename", SAVED)
def test_a_fleet_reads_the_same_however_it_was_saved(filename):
    assert parse(SAVED[filename], filename) == HOSTS


def test_every_column_reaches_its_field():
    [host] = parse(
        "host,kind,ip,region,pd,rack,type,disk_tb,gpu,GPU model,watts,idle watts,CPU model,"
        "label:disk,labels\n"
        'a,Inventory,::1,eu,p,="007",big,2,8.0,H100,1.2kW,n/a,Epyc,ssd,"x=1, y = two words z="\n'
    )
    assert host.model_dump(exclude_none=True) == {
        "name": "a",
        "kind": "inventory",
        "address": "::1",
        "region": "eu",
        "power_domain": "p",
        "rack": "007",
        "type": "big",
        "disk": 2 * 10**12,
        "gpus": 8,
        "gpu_model": "H100",
        "peak_watts": 1200,
        "labels": {"cpu_model": "Epyc", "disk": "ssd", "x": "1", "y": "two words", "z": ""},
    }


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("name\na\n\nb\nA", "f:5: name: a is already on line 2"),
        ("name\na.example.com", "f:2: name: 'a.example.com' is not a name"),
        ("name,cpu\n,4", "f:2: name: is required"),
        ("name,cpu\na,many", "f:2: cpu: 'many' is not a number"),
        ("name,cpu\na,-4", "f:2: cpu: -4 is negative"),
        ("name,cpu\na,1,5", "f:2: the row has 3 cells"),
        ("name,rack,cpu\na,4", "f:2: the row has 2 cells"),
        ("name,cpu,\na,1,5", "f:2: '5' is in column 3"),
        ('name,cpu\na,"1,024"', "f:2: cpu: 1,024 could be 1.024 or 1024"),
        ("name;cpu\na;1.024", "f:2: cpu: 1.024 could be 1.024 or 1024"),
        ("name,memory\na,65842312", "f:2: memory: 65842312 has no unit"),
        ("name,memory\na,64g", "f:2: memory: the unit of '64g' is unclear"),
        ("name,gpus\na,17", "f:2: gpus: must be at most 16"),
        ("name,kind\na,simulatd", "f:2: kind: cannot be 'simulatd': did you mean simulated?"),
        ("name,ip\na,10.0.0.1:22", "f:2: address: '10.0.0.1:22' is not an address"),
        ("name,dc\na,east\nb,East", "f:3: datacenter: 'East' is spelt 'east' above"),
        ("name,labels\na,ssd", "f:2: labels: 'ssd' is not a label"),
        ("name,cpu,cores\na,1,2", "f:2: cores: gives cpu_milli a second time"),
        ("title\nname,memroy\na,1Gi", "f:2: memroy: did you mean memory?"),
        ("name,rack,Rack\na,1,2", "f:1: the column 'Rack' is there twice"),
        ('name,rack\na,"r1\nb,r2', "f:2: not valid CSV"),
        ("a,1\nb,2", "f:1: there is no header"),
        ("name,cpu\n", "f:1: there is no host"),
        ("PK\x03\x04", "f: this is a workbook"),
        ("- name: a\n- name: b\n  cpu: [1]", "f:3: cpu: must be one value"),
        ("- name: a\n- name: a", "f:2: name: a is already on line 1"),
        ("hosts: [{name: a}]\nhots: []", "f:2: hots: only hosts"),
        ('[\n{"name": "a"},\n{"name": "b", "rakc": 1}]', "f:3: rakc: did you mean rack?"),
    ],
)
def test_a_bad_row_is_named_by_its_line(text, start):
    with pytest.raises(BadInput) as caught:
        parse(text, "f")
    assert str(caught.value).startswith(start)


def test_a_file_is_read_from_its_path_and_a_missing_one_is_bad_input(tmp_path):
    path = tmp_path / "fleet.csv"
    with pytest.raises(BadInput, match="cannot be read"):
        read_fleet(path)
    path.write_text(CSV, encoding="utf-8")
    assert read_fleet(path) == HOSTS


@pytest.mark.parametrize(
    "text", ["1234.5", "1234,5", "1,234.5", "1.234,5", "1\u202f234,50", "1'234.5", "1.2345E+03"]
)
def test_a_number_is_read_in_any_locale(text):
    assert parse_number(text) == Decimal("1234.5")
