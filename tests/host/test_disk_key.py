"""The agent's folder, encrypted under a key that the real `systemd-creds` protects."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest

from opentwine.host.folder import AgentFolder
from opentwine.schemas.errors import Refusal
from support.agent_rig import TOKEN
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("systemd-creds"), reason="needs root and systemd-creds"
)
SECRET = "correct-horse-battery"


@pytest.fixture(autouse=True)
def host_secret(tmp_path, monkeypatch):
    """Stands for /var/lib/systemd/credential.secret, which a test must leave alone."""
    monkeypatch.setenv("SYSTEMD_CREDENTIAL_SECRET", str(tmp_path / "credential.secret"))
    return tmp_path / "credential.secret"


def files_with(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if text.encode() in path.read_bytes())


def opened(root, protection):
    with closing(AgentFolder(root)) as folder:
        folder.open()
        folder.protect(protection)
        return folder


def test_an_agent_encrypts_its_folder_and_restarts_a_task_from_it(new_agent, host_secret):
    agent = new_agent(TW_TOKEN="", SYSTEMD_CREDENTIAL_SECRET=str(host_secret))
    agent.folder.mkdir()
    (agent.folder / "token").write_text(TOKEN)
    uses = {"secrets": {"pin": {"env": "PIN"}}, "launch": {"secrets": {"pin": SECRET}}}
    script = 'echo "${#PIN}" >> starts; exec sleep 600'
    before = agent.start_agent().run(script, job="before", **uses)
    before.read("starts")
    wait_until(lambda: files_with(agent.folder, SECRET) == ["before.0.json"], ignoring=OSError)

    agent.kill_agent()
    agent.env["TW_AGENT_DISK_KEY"] = "host"
    after = agent.start_agent().run(script, job="after", **uses)
    after.until(state="running")
    after.read("starts")
    agent.cut_power()
    assert files_with(agent.folder, SECRET) == files_with(agent.folder, TOKEN) == []

    agent.server.launches.clear()
    agent.start_agent()
    for task in (before, after):
        wait_until(lambda task=task: task.read("starts") == f"{len(SECRET)}\n" * 2)


def test_a_copy_of_the_folder_is_of_no_use_on_another_host(tmp_path, host_secret):
    root = tmp_path / "agent"
    opened(root, "host").write_private(root / "token", b"mine")
    assert ((root / "format").read_text(), AgentFolder(root).saved_token()) == ("2\n", "mine")

    kept = host_secret.rename(tmp_path / "kept")
    for protection in ("host", "auto", "none"):
        with pytest.raises(Refusal, match="disk-key cannot be decrypted"):
            opened(root, protection)

    kept.replace(host_secret)
    opened(root, "none")
    assert ((root / "token").read_text(), (root / "format").read_text()) == ("mine", "1\n")
    assert not (root / "disk-key").exists()


def test_a_damaged_file_reads_as_empty(tmp_path):
    folder = opened(tmp_path / "agent", "host")
    folder.write_private(path := folder.slots / "web.0.json", b"{}")
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:22]):
        path.write_bytes(damaged)
        assert folder.read_private(path) == b""


def test_where_no_key_can_be_made_only_auto_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="TW_AGENT_DISK_KEY is tpm, but systemd-creds did not run"):
        opened(tmp_path / "agent", "tpm")
    folder = opened(tmp_path / "agent", "auto")
    folder.write_private(folder.root / "token", b"mine")
    assert folder.read_private(folder.root / "token") == b"mine"
    assert "cannot make a key" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("swtpm"), reason="needs swtpm and libtss2")
def test_a_stolen_disk_is_of_no_use_without_the_tpm(tmp_path, monkeypatch):
    def use_tpm(name):
        (state := tmp_path / name).mkdir(exist_ok=True)
        (socket := state / "socket").unlink(missing_ok=True)
        monkeypatch.setenv("SYSTEMD_TPM2_DEVICE", f"swtpm:path={socket}")
        command = ["swtpm", "socket", "--tpm2", f"--tpmstate=dir={state}"]
        command += [f"--server=type=unixio,path={socket}", f"--ctrl=type=unixio,path={socket}.ctrl"]
        with subprocess.Popen([*command, "--flags=not-need-init,startup-clear"]) as tpm:
            try:
                wait_until(socket.exists)
                return opened(root, "tpm").read_private(root / "token")
            finally:
                tpm.terminate()

    root = tmp_path / "agent"
    opened(root, "host").write_private(root / "token", b"mine")
    assert use_tpm("own") == b"mine"
    with pytest.raises(Refusal, match="cannot be decrypted"):
        use_tpm("other")
    assert use_tpm("own") == b"mine"
