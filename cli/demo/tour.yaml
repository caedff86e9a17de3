# What the tour of `tw demo` runs.
kind: job
name: web
count: 6
command: [python3, -m, http.server, --bind, "${host.address}", "${ports.http}"]
files:
  index.html: {text: Release 1}
resources: {cpu: 1, memory: 1Gi}
ports: {http: auto}
health: {http: /, interval: 1s, timeout: 5s}
update: {max_unavailable: 2, min_healthy: 1s}
---
kind: entitlement
name: research
quota: {hosts: 2}
opportunistic: true
---
kind: job
name: train
entitlement: research
type: batch
count: 4
command: [sh, -c, 'for epoch in $(seq 720); do echo "epoch $epoch of 720"; sleep 5; done']
resources: {cpu: 8, memory: 16Gi}
---
kind: maintenance
name: kernel-patch
# The tour puts the host of an etcd member here.
hosts: [host-1]
run: patch-and-reboot
