"""docs/install.md, followed in a qemu guest. Only scripts/test-install runs these.

Each class has a fresh machine, and its tests build on each other.
"""

import json
import os
import re
from pathlib import Path

import pytest

from opentwine.workers.dev.temporal import TUNING
from support.guest import ROOT, Guest
from support.images import busybox_image

BUILT = os.environ.get("OPENTWINE_TEST_GUEST")
if not BUILT:
    pytest.skip("needs a guest: run scripts/test-install", allow_module_level=True)

RELEASE_010 = "e8e33f7"
# The first block of the manual, which puts `tw` on a machine.
INSTALL_PROGRAM = re.search(r"```sh\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.S)[1]
# An emulated machine is too slow for the default time limits.
SLOW = {"TW_SUSPECT_AFTER": "5m", "TW_LOST_AFTER": "20m"}
SLOWLY = "--timeout 20m " + " ".join(f"--set {name}={value}" for name, value in SLOW.items())
ADMIN = ". /etc/opentwine/admin.env\n"
WORD = "hello-from-a-secret"
# Each start adds the secret to a page, which is on a volume.
JOB = b"""
kind: job
name: web
image: oci:/srv/images/busybox:latest
command: [sh, -c, 'echo $WORD >> /data/index.html; exec httpd -f -p 8080 -h /data']
secrets: {word: {env: WORD}}
ports: {http: 8080}
volumes: {data: {path: /data}}
health: {tcp: http, interval: 10s, timeout: 10s}
stop: {timeout: 1s}
"""
PAGE = "busybox wget -qO- http://127.0.0.1:8080/"
TASK = "busybox pidof httpd"
SERVICES = "systemctl show --value -p MainPID " + " ".join(
    f"opentwine-{name}" for name in ("postgres", "temporal", "server", "scheduler@shard-1", "agent")
)


@pytest.fixture(scope="class")
def guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    with Guest(BUILT, folder) as booted:
        # Under emulation an idle region takes half of the processor, which commands need more.
        booted.run("systemctl set-property ssh CPUWeight=300")
        booted.put_folder(Path(BUILT, "wheels"), "/srv/wheels")
        booted.put_folder(busybox_image(folder / "busybox").layout, "/srv/images/busybox")
        booted.put_checkout("/root/opentwine")
        yield booted
        booted.run("journalctl -q -n 100 -u 'opentwine-*'; sync")


def run_a_container(guest):
    guest.run(f"{ADMIN}echo {WORD} | tw secret set word")
    guest.run(f"{ADMIN}tw apply -", JOB)
    assert guest.run(PAGE) == f"{WORD}\n"


def findings(guest, exits=0):
    """Whatever `tw doctor` does not call ok."""
    report = json.loads(guest.run("tw doctor --json", exits=exits))
    return {each["subject"]: each for each in report["findings"] if each["level"] != "ok"}


def until_well(guest):
    guest.until(
        "tw doctor > /tmp/doctor || true; cat /tmp/doctor; grep -q '^0 problems, 0 w' /tmp/doctor"
    )


def check_that_secrets_are_encrypted(guest):
    """Only the page that the task wrote has its secret, and the host's token is in no file."""
    files = "find /var/lib/opentwine-agent -xdev -type f"
    found = guest.run(f"{files} -exec grep -l -e {WORD} -e twt_ {{}} +")
    assert [Path(line).name for line in found.splitlines()] == ["index.html"]
    guest.run("""
        cd /var/lib/opentwine-agent
        for file in token slots/*; do head -1 $file | grep -x 'opentwine encrypted'; done
        tail -n +2 disk-key | systemd-creds --name=opentwine-agent decrypt - /dev/null
    """)


class TestANewRegion:
    def test_a_dry_run_changes_nothing(self, guest):
        guest.run(f"cd opentwine\n{INSTALL_PROGRAM}")
        plan = json.loads(guest.run("tw install server --dry-run --json"))
        assert plan["obstacles"] == []
        guest.run("test ! -e /etc/opentwine; test ! -e /var/lib/opentwine; ! id opentwine")

    def test_two_commands_make_a_region_that_runs_a_container(self, guest):
        said = guest.run(f"tw install server --address tw.example.com {SLOWLY}")
        line = said.splitlines()[-1]
        said = guest.run(f"{line} --rack r1 --set TW_AGENT_IMAGE_FOLDERS=/srv/images")
        assert "install the packages umoci, conntrack, rsync, restic" in said
        run_a_container(guest)
        until_well(guest)

    def test_the_agent_keeps_its_secrets_under_a_systemd_credential(self, guest):
        check_that_secrets_are_encrypted(guest)

    def test_other_users_reach_neither_store(self, guest):
        listening = re.findall(r":(\d+) ", guest.run("ss -Hltn"))
        assert set(listening) == {"22", "7700", "7701", "7703", "8080"}
        nobody = "runuser -u nobody -- env HOME=/tmp"
        temporal = (
            "/opt/opentwine-tools/bin/temporal operator cluster health --address 127.0.0.1:7703 "
            "--tls-ca-path /etc/opentwine/temporal/ca.crt"
        )
        keys = "/etc/opentwine/temporal/client"
        with_key = f"{temporal} --tls-cert-path {keys}.crt --tls-key-path {keys}.key"
        assert "SERVING" in guest.run(with_key)
        guest.run(f"{nobody} {temporal}", exits=1)
        assert "permission denied" in guest.run(f"{nobody} {with_key}", exits=1)
        psql = "psql -h /var/lib/opentwine/postgres -U opentwine -c 'SELECT 1'"
        guest.run(psql)
        assert "Permission denied" in guest.run(f"{nobody} {psql}", exits=2)

    def test_a_second_run_or_a_mistake_restarts_nothing(self, guest):
        state = f"{SERVICES}; {TASK}; cat /etc/opentwine/*.env /etc/opentwine/*/* | sha256sum"
        before = guest.run(state)
        guest.run("tw install server; tw install agent")
        wrong = "--database-url postgresql://tw@127.0.0.1:1/tw"
        assert "unavailable" in guest.run(f"tw install server {wrong}", exits=1)
        said = guest.run("tw install agent --url https://10.0.2.15:7700", exits=1)
        assert "tw install server --address" in said
        assert guest.run(state) == before

    def test_everything_comes_back_after_a_reboot(self, guest):
        guest.reboot()
        guest.until(f'test "$({PAGE} | wc -l)" = 2')
        until_well(guest)

    def test_a_backup_is_restored_while_the_task_runs(self, guest):
        guest.run(f"{ADMIN}tw job wait web; systemctl start opentwine-backup")
        guest.run(f"{ADMIN}echo later | tw secret set later")
        task = guest.run(TASK)
        newest = "$(ls /var/lib/opentwine/backups/region/*.dump | tail -1)"
        guest.run(f"head -c 20000 {newest} > /root/cut.dump")
        assert "pg_restore" in guest.run("tw install server --restore /root/cut.dump", exits=1)
        assert "later" in guest.run(f"{ADMIN}tw secret list")

        guest.run(f"tw install server --restore {newest}")
        assert "later" not in guest.run(f"{ADMIN}tw secret list")
        guest.until(f"{ADMIN}tw recovery status | grep 'not paused'")
        assert guest.run(TASK) == task
        guest.run(f"{ADMIN}tw job restart web")
        assert guest.run(PAGE) == f"{WORD}\n" * 3

    def test_the_doctors_remedies_work(self, guest):
        guest.run(
            "chmod 644 /etc/opentwine/agent.env; systemctl stop opentwine-scheduler@shard-1\n"
            "touch -d '3 days ago' /var/lib/opentwine/backups/region/*"
        )
        found = findings(guest, exits=1)
        for subject in ("settings", "opentwine-scheduler@shard-1.service", "backups"):
            guest.run(re.match("Run `(.*?)`", found[subject]["remedy"])[1])
        until_well(guest)

    def test_uninstalling_keeps_the_data_and_the_task(self, guest):
        task = guest.run(TASK)
        guest.run("tw install agent --uninstall; tw install server --uninstall")
        left = (
            "find /etc/systemd -name 'opentwine*'; busybox ps -o user,args | grep ^opentwin || true"
        )
        assert guest.run(left) == ""
        guest.run("tw install server; tw install agent")
        guest.run(f"{ADMIN}tw job wait web")
        assert guest.run(TASK) == task


# As the manual of 0.1.0 has it, with Debian's PostgreSQL and a Temporal of one's own.
STORES = f"""
systemctl enable --now postgresql
runuser -u postgres -- psql -c "CREATE ROLE opentwine LOGIN PASSWORD 'pw'" \
    -c "CREATE DATABASE opentwine OWNER opentwine"
ln -s /opt/opentwine-tools/bin/temporal /usr/local/bin/
systemd-run --unit temporal --uid root -p Restart=always temporal server start-dev --headless \
    --log-level=warn --ip 127.0.0.1 --db-filename /root/temporal.db {" ".join(TUNING)}
"""
URL = "postgresql://opentwine:pw@127.0.0.1/opentwine?sslmode=require"
INSTALL_010 = f"""
cd release-0.1.0
/opt/opentwine/bin/pip install -q -c requirements.txt .
ln -s /opt/opentwine/bin/tw /usr/local/bin/tw
useradd --system opentwine
deploy/compose/prepare tw.example.com
install -D -m 600 /dev/stdin /etc/opentwine/control.env <<END
TW_DATABASE_URL={URL}
TW_SECRET_KEY=$(openssl rand -hex 32)
TW_TEMPORAL_SERVER=127.0.0.1:7233
TW_TEMPORAL_NAMESPACE=opentwine
TW_LISTEN=0.0.0.0:7700
TW_GATEWAY_LISTEN=0.0.0.0:7701
TW_TLS_CERT=/etc/opentwine/server.crt
TW_TLS_KEY=/etc/opentwine/server.key
TW_SUSPECT_AFTER={SLOW["TW_SUSPECT_AFTER"]}
TW_LOST_AFTER={SLOW["TW_LOST_AFTER"]}
END
install -g opentwine -m 640 tls/server.crt tls/server.key tls/ca.crt /etc/opentwine/
cp deploy/systemd/* /etc/systemd/system/
export TW_DATABASE_URL={URL}
temporal operator namespace create --namespace opentwine --retention 72h
tw migrate
echo "export TW_URL=https://tw.example.com:7700 TW_CA_FILE=/etc/opentwine/ca.crt" \
    "TW_TOKEN=$(tw bootstrap)" > /etc/opentwine/admin.env
systemctl enable --now opentwine-server
"""
JOIN_010 = f"""{ADMIN}
apt-get update -qq; apt-get install -qq umoci
install -D -m 600 /dev/stdin /etc/opentwine/agent.env <<END
TW_URL=$TW_URL
TW_CA_FILE=$TW_CA_FILE
TW_JOIN_TOKEN=$(tw token create --role join 2>&1 | grep -o 'twt_[0-9a-f_]*' | head -1)
TW_AGENT_IMAGE_FOLDERS=/srv/images
END
systemctl enable --now opentwine-agent
"""


class TestAnUpgradeFrom010:
    def test_the_old_units_keep_libpq_from_using_tls(self, guest):
        guest.put_checkout("/root/release-0.1.0", RELEASE_010)
        guest.run(STORES)
        guest.until("journalctl -u temporal | grep 'Temporal Server:'")
        guest.run(INSTALL_010)
        guest.until("journalctl -u opentwine-server | grep 'postgresql.crt.*Permission denied'")

    def test_the_old_release_runs_a_container(self, guest):
        guest.run(
            "sed -i /ProtectHome/d /etc/systemd/system/opentwine-*; systemctl daemon-reload\n"
            "systemctl restart opentwine-server; systemctl enable --now opentwine-scheduler@shard-1"
        )
        guest.until(f"ss -Hltn | grep :7700; {ADMIN}tw shard list")
        guest.run(JOIN_010)
        guest.until(f"{ADMIN}tw host list | grep healthy")
        run_a_container(guest)

    def test_the_installers_upgrade_it_and_no_task_stops(self, guest):
        task = guest.run(TASK)
        # A clone that is updated keeps what pip has built in it.
        guest.run("mv release-0.1.0/build opentwine/")
        guest.run(f"cd opentwine\n{INSTALL_PROGRAM}")
        assert "a backup of the old schema" in guest.run("tw install server --timeout 20m")
        guest.run("tw install agent")
        until_well(guest)
        assert guest.run(TASK) == task
        guest.run(f"{ADMIN}tw job restart web")
        assert guest.run(PAGE) == f"{WORD}\n" * 2

    def test_the_old_agents_folder_is_now_encrypted(self, guest):
        check_that_secrets_are_encrypted(guest)

    def test_the_new_units_let_libpq_use_tls(self, guest):
        assert ":/home/opentwine:" in guest.run("getent passwd opentwine")
        guest.run("systemctl show -p ProtectHome opentwine-server | grep tmpfs")
        query = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)"
        assert guest.run(f"psql -At {URL} -c \"{query} WHERE usename = 'opentwine'\"") == "t\n"

    def test_a_nightly_backup_is_restored_into_ones_own_postgresql(self, guest):
        guest.run(f"{ADMIN}systemctl start opentwine-backup; echo later | tw secret set later")
        task = guest.run(TASK)
        guest.run(f"""
            systemctl stop opentwine-server opentwine-scheduler@shard-1
            runuser -u postgres -- psql -c "ALTER DATABASE opentwine RENAME TO damaged" \
                -c "CREATE DATABASE opentwine OWNER opentwine"
            pg_restore --single-transaction --no-owner --dbname={URL} \
                $(ls /var/lib/opentwine/backups/region/*.dump | tail -1)
            tw install server --timeout 20m
        """)
        guest.until(f"{ADMIN}tw recovery status | grep 'not paused'")
        assert "later" not in guest.run(f"{ADMIN}tw secret list")
        assert guest.run(TASK) == task
