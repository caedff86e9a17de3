"""The qemu guest of scripts/test-install, driven over SSH.

with Guest(built, folder) as guest:
    guest.run("systemctl is-system-running")
"""

import os
import socket
import subprocess
import time
from pathlib import Path

from support.waiting import wait_until

ROOT = Path(__file__).parents[2]
# Under emulation on a busy machine, starting one Python program can take a minute.
PATIENCE = 900


class Guest:
    def __init__(self, built, folder):
        """`built` has the disk that the script made. Changes go to a file in `folder`."""
        self.built, self.folder = Path(built), Path(folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def __enter__(self):
        disk = self.folder / "disk.qcow2"
        if not disk.exists():
            base = ["-f", "qcow2", "-F", "raw", "-b", self.built / "root.img"]
            subprocess.run(["qemu-img", "create", "-q", *base, disk], check=True)
        self.qemu = subprocess.Popen(
            [
                *("qemu-system-x86_64", "-accel", os.environ.get("QEMU_ACCEL", "tcg")),
                *("-cpu", "Westmere", "-smp", "1", "-m", "3072", "-device", "virtio-rng-pci"),
                *("-display", "none", "-monitor", "none", "-serial", f"file:{self.folder}/console"),
                # With `restrict`, the guest can reach nothing outside itself.
                *("-nic", f"user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:22"),
                *("-kernel", self.built / "kernel", "-initrd", self.built / "initrd"),
                *("-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"),
                *("-drive", f"file={disk},format=qcow2,if=virtio"),
            ],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self._wait_for_boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.qemu.terminate()
        self.qemu.wait()

    def ssh(self):
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=error"]
        options += ["BatchMode=yes", "ConnectTimeout=30", "KexAlgorithms=curve25519-sha256"]
        login = ["-F", "none", "-i", str(self.built / "key"), "-p", str(self.port)]
        return ["ssh", *(f"-o{option}" for option in options), *login, "root@127.0.0.1"]

    def attempt(self, script, stdin=b""):
        """Runs a script as root. Returns its exit code, and its output with its errors."""
        command = [*self.ssh(), f"exec 2>&1; set -e\n{script}"]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=2 * PATIENCE)
        return done.returncode, (done.stdout + done.stderr).decode(errors="replace")

    def run(self, script, stdin=b"", exits=0):
        began = time.monotonic()
        code, said = self.attempt(script, stdin)
        print(f"# {script.strip()}  # {time.monotonic() - began:.0f} s\n{said}", flush=True)
        assert code == exits, said
        return said

    def until(self, script):
        return wait_until(
            lambda: self.run(script) or True, PATIENCE, ignoring=AssertionError, interval=10
        )

    def put(self, archive, folder):
        self.run(f"mkdir -p {folder}; tar -x -C {folder}", archive)

    def put_folder(self, source, folder):
        self.put(subprocess.check_output(["tar", "-c", "-C", source, "."]), folder)

    def put_checkout(self, folder, commit=None):
        """The files of that commit, or else those of the working tree."""
        files = "git ls-files -zco --exclude-standard | tar -c --null --ignore-failed-read -T -"
        command = f"git archive {commit}" if commit else files
        self.put(subprocess.check_output(command, shell=True, cwd=ROOT), folder)

    def reboot(self):
        before = self._wait_for_boot()
        self.attempt("systemctl reboot")
        self._wait_for_boot(after=before)

    def _wait_for_boot(self, after=None):
        def boot_id():
            assert self.qemu.poll() is None, "qemu has exited"
            code, said = self.attempt("cat /proc/sys/kernel/random/boot_id")
            return code == 0 and said != after and said

        return wait_until(boot_id, PATIENCE, interval=2)
