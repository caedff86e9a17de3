# A web job that follows its load, and batch work that runs on the hosts that it leaves idle.
# run.py plays a night and a morning with these.
kind: profile
name: serving
sysctls: {net.core.somaxconn: 4096}
---
kind: profile
name: crunching
sysctls: {net.core.somaxconn: 512}
---
kind: entitlement
name: storefront
quota: {hosts: 3}
profile: serving
lend: {recall_deadline: 20s}
---
kind: entitlement
name: analytics
profile: crunching
opportunistic: true
---
kind: job
name: storefront
entitlement: storefront
count: 3
command: [python3, -m, http.server, --bind, "${host.address}", "${ports.http}"]
ports: {http: auto}
resources: {cpu: 12, memory: 1Gi} # One to a dev host.
health: {http: /, interval: 1s}
update: {min_healthy: 0s}
autoscale:
  min: 1
  max: 3
  metric: {pushed: requests}
  target: 100
  scale_in_after: 4s # The default, 30m, suits real traffic.
