"""Hosts in network namespaces on a bridge of their own, which tests can really cut off."""

import contextlib
import ipaddress
import json
import os
import shutil
import subprocess

from opentwine.workers.dev.claims import Claims

# Set aside for testing network devices (RFC 2544), so no real network should have it.
_SUBNETS = list(ipaddress.ip_network("198.19.0.0/16").subnets(new_prefix=24))
_TOOLS = ("ip", "nft", "nsenter", "unshare")


def why_no_namespaces():
    """None if this machine lets us make them."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"network namespaces need {', '.join(missing)}"
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    return f"cannot make namespaces: {trial.stderr.strip()}" if trial.returncode else None


class HostNetwork:
    """Firewall rules live inside the hosts' namespaces, which have no route beyond the bridge."""

    def __init__(self, hosts):
        self.hosts = list(hosts)
        self._claims = Claims()
        number = self._claims.take("bridge", range(len(_SUBNETS)), is_free=_is_unused)
        self._subnet = _SUBNETS[number]
        self.bridge = _bridge_name(number)
        self.address = str(self._subnet[1])
        try:
            self._remove()
            self._make()
        except BaseException:
            self.close()
            raise

    def address_of(self, host):
        return str(self._subnet[self.hosts.index(host) + 2])

    def namespace_of(self, host):
        return f"/run/netns/{self._name(host)}"

    def description(self):
        """For `tw dev --network`."""
        hosts = {
            host: {"address": self.address_of(host), "namespace": self.namespace_of(host)}
            for host in self.hosts
        }
        return {"address": self.address, "hosts": hosts}

    def run(self, host, *command, input=None):
        """Runs a command in the host's namespace, and returns its output."""
        return _run("nsenter", f"--net={self.namespace_of(host)}", *command, input=input)

    def partition(self, host, *, peers=None):
        """Drops all of the host's packets, or only those to and from the addresses in `peers`.

        `peers=[network.address]` cuts it from the control plane, and from the test itself.
        """
        listed = "{" + ", ".join(peers or []) + "}"
        source, target = (f"ip saddr {listed}", f"ip daddr {listed}") if peers else ("", "")
        rules = f"""
            table inet partition {{
                chain arriving {{
                    type filter hook input priority 0; iifname "eth0" {source} drop;
                }}
                chain leaving {{
                    type filter hook postrouting priority 0; oifname "eth0" {target} drop;
                }}
            }}
        """
        self.run(host, "nft", "-f", "-", input=rules)

    def heal(self, host):
        rules = "add table inet partition\ndelete table inet partition\n"
        self.run(host, "nft", "-f", "-", input=rules)

    def close(self):
        self._remove()
        self._claims.close()

    def _name(self, host):
        return f"{self.bridge}h{self.hosts.index(host) + 1}"

    def _make(self):
        # Without an address of its own, a bridge takes one from its ports as they come and go.
        mac = "02:74:77:00:00:" + format(self._subnet[0].packed[2], "02x")
        outside = [
            f"link add {self.bridge} address {mac} type bridge",
            f"address add {self.address}/24 dev {self.bridge}",
            f"link set {self.bridge} up",
        ]
        for name in map(self._name, self.hosts):
            outside += [
                f"netns add {name}",
                f"link add {name} type veth peer name eth0 netns {name}",
                f"link set {name} master {self.bridge} up",
            ]
        _run("ip", "-batch", "-", input="\n".join(outside))
        for host in self.hosts:
            address = f"address add {self.address_of(host)}/24 dev eth0"
            self.run(
                host, "ip", "-batch", "-", input=f"link set lo up\n{address}\nlink set eth0 up"
            )

    def _remove(self):
        """We hold the claim, so anything with these names is ours or a killed test run's."""
        for link in _ip_json("link"):
            if link["ifname"] == self.bridge or link["ifname"].startswith(f"{self.bridge}h"):
                with contextlib.suppress(AssertionError):
                    _run("ip", "link", "delete", link["ifname"])
        for namespace in _ip_json("netns"):
            if namespace["name"].startswith(f"{self.bridge}h"):
                _run("ip", "netns", "delete", namespace["name"])


def _bridge_name(number):
    return f"twdev{number}"


def _is_unused(number):
    return not any(
        ipaddress.ip_network(route["dst"]).overlaps(_SUBNETS[number])
        for route in _ip_json("route")
        if route["dst"] != "default" and route.get("dev") != _bridge_name(number)
    )


def _ip_json(kind):
    return json.loads(_run("ip", "-json", kind, "list") or "[]")


def _run(*command, input=None):
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{command} failed: {done.stderr}"
    return done.stdout
