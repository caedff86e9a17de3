"""Hosts that come back with another size or address."""

USUAL_CPU = 8000


class Hardware:
    def __init__(self, region):
        self.region = region
        # For each host that was resized: the CPU that was in use there at the last check.
        self._used = {}

    def _some_machine(self):
        region = self.region
        busy = [name for name in sorted(region.machines) if self._booked_on(name)]
        return region.machines[region.random.choice(busy or sorted(region.machines))]

    def _booked_on(self, name):
        return sum(placement.cpu for _, placement in self.region.placements_on(name))

    def _used_on(self, name):
        """A host that is cut off may still run tasks that are no longer booked there."""
        running = self.region.machines[name].running()
        return max(self._booked_on(name), sum(p.spec.resources.cpu_milli for _, p in running))

    def resize(self, _):
        machine = self._some_machine()
        machine.cpu = self.region.random.choice([1000, 2000, 4000, USUAL_CPU])
        self._used[machine.view.name] = self._used_on(machine.view.name)
        return machine.view.name, machine.cpu

    def change_address(self, _):
        host = self._some_machine().view
        self.region.seen["address changed"] += 1
        host.address = f"127.0.10.{self.region.seen['address changed']}"
        return host.name, host.address

    def limits(self):
        """What may be booked on each host. One that has shrunk may only lose what is too much."""
        machines = self.region.machines.items()
        return {name: max(each.cpu, self._used.get(name, 0)) for name, each in machines}

    def note_use(self):
        self._used = {name: self._used_on(name) for name in self._used}
        self.region.seen["step with a host that is too small"] += any(
            used > self.region.machines[name].cpu for name, used in self._used.items()
        )

    def check_that_the_excess_is_dealt_with(self):
        for name, machine in self.region.machines.items():
            operations = [
                job.state.operations.get(placement.index)
                for job, placement in self.region.placements_on(name)
            ]
            is_too_small = self._booked_on(name) > machine.cpu
            assert any(operations) or not is_too_small, f"nothing leaves {name}, which has shrunk"

    def heal(self):
        for machine in self.region.machines.values():
            machine.cpu = USUAL_CPU

    def check_addresses(self):
        for machine in self.region.machines.values():
            for slot, process in machine.running():
                is_stale = process.spec.ports and process.address != machine.view.address
                assert not is_stale, f"{slot} still listens on {process.address}"
