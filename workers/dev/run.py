"""Runs a dev stack in the foreground: locks its folder, starts it, and cleans up afterwards."""

import contextlib
import fcntl
import os
import resource
import shlex
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from ...formats.fleet_file import read_fleet
from ...host.files import write_atomically
from ...schemas.errors import BadInput, Conflict, Refusal
from ...schemas.inventory import HostFacts
from . import control
from .claims import Claims
from .hosts import DEFAULT_HOSTS, MAX_FLEET_AGENTS, plan_hosts
from .processes import Processes, Stopping, adopt_orphans, remove_at_death
from .stack import DevStack, cut_all_power
from .state import Network, Options, State


def run_stack(options: Options) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP. Run it in its own process: it kills all children."""
    folder = options.folder.absolute()
    fleet = read_fleet(options.fleet) if options.fleet else None
    network = _read_network(options.network) if options.network else None
    with _lock_folder(folder), contextlib.closing(Claims()) as claims:
        state = State.load(folder)
        inventory = _apply_options(state, options, fleet)
        (folder / "env").unlink(missing_ok=True)
        processes = Processes(folder)
        processes.kill_leftovers()
        cut_all_power(folder)

        stack = DevStack(folder, state, processes, claims, network)
        _prepare_process(processes)
        try:
            _serve(stack, inventory)
        except Stopping:
            pass
        except Refusal:
            # Ctrl-C also makes a download fail, which is not worth reporting.
            if not processes.interrupted:
                raise
        finally:
            (folder / "env").unlink(missing_ok=True)
            stack.stop_all()
    _say("The dev stack has stopped. Its state is kept for the next `tw dev`.")


def _serve(stack: DevStack, inventory: list[HostFacts]) -> None:
    began = time.monotonic()
    _say(f"Starting the dev stack in {stack.folder}")
    stack.start_all(inventory)
    with control.serving(stack.folder, stack.crash, stack.start, stack.pids):
        remove_at_death(stack.folder / "env")
        env = stack.env()
        lines = (f"{name}={shlex.quote(value)}\n" for name, value in env.items())
        write_atomically(stack.folder / "env", "".join(lines).encode())
        _say(
            f"Ready after {time.monotonic() - began:.1f}s. Ctrl-C stops everything.\n"
            f"  Hosts          {len(stack.agents)} real, {len(stack.simulated)} simulated\n"
            f"  Pages and API  {env['TW_URL']}\n"
            f"  Temporal's UI  {env['TW_TEMPORAL_UI_URL']}\n"
            f"  Token          TW_TOKEN in {stack.folder / 'env'}\n"
            f"  Logs           {stack.folder / 'logs'}"
        )
        known_dead: set[str] = set()
        while not stack.processes.stopping:
            time.sleep(0.2)
            dead = set(stack.processes.reap())
            for name in sorted(dead - known_dead):
                log = stack.processes.log(name)
                _say(f"{name} has exited: see {log}. `tw dev start {name}` brings it back.")
            known_dead = dead


def _apply_options(
    state: State, options: Options, fleet: list[HostFacts] | None
) -> list[HostFacts]:
    """Returns the inventory-only hosts, which the state does not hold."""
    state.separate_stores |= options.separate_stores
    state.set_shards(options.shards or state.shards)
    if options.separate_stores and not state.shards_with_stores:
        _say("Only a new shard gets stores of its own. Raise --shards to add one.")
    state.servers = options.servers or state.servers
    state.brokers = state.brokers if options.brokers is None else options.brokers
    if state.hosts is not None and (options.hosts, options.simulated, fleet) == (None, None, None):
        return []
    default = DEFAULT_HOSTS if fleet is None else 0
    count = default if options.hosts is None else options.hosts
    hosts, demoted = plan_hosts(count, options.simulated or 0, fleet or [])
    if demoted:
        _say(
            f"At most {MAX_FLEET_AGENTS} of the fleet's real hosts get an agent. "
            f"The other {demoted} are simulated: they start no process."
        )
    state.hosts = [host for host in hosts if host.kind != "inventory"]
    return [host for host in hosts if host.kind == "inventory"]


def _read_network(path: Path) -> Network:
    try:
        return Network.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise BadInput(f"{path} does not describe a network: {error}") from None


@contextlib.contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a+")
    except OSError as error:
        raise BadInput(f"cannot use {folder} as the dev folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise Conflict(
                f"a dev stack is already running in {folder} (pid {lock.read().strip()}): "
                "stop it, or give another --dir"
            ) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        yield


def _prepare_process(processes: Processes) -> None:
    adopt_orphans()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Leave SIGHUP ignored under nohup.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: processes.interrupt())
    # Each simulated host holds connections, in its own process and in the server's.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))


def _say(text: str) -> None:
    # After SIGHUP there is no terminal, but the cleanup must continue.
    with contextlib.suppress(OSError):
        os.write(1, os.fsencode(text + "\n"))
