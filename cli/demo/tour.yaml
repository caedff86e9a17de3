# What the tour of `tw demo` runs.
kind: job
name: web
count: 6
command: [python3, -m, http.server, --bind, "${host.address}", "${ports.http}"]
files:
  index.html: {text: Release 1}
resources: {cpu: 1, memory: 1Gi}
ports: {http: auto}
health: {http: /, port: http, interval: 1s, timeout: 3s}
update: {max_unavailable: 2, min_healthy: 2s}
