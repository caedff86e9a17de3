# Six plain processes that serve HTTP. Change RELEASE and apply the file again to see a rollout.
kind: job
name: web
count: 6
command: [python3, -m, http.server, --bind, "${host.address}", "${ports.http}"]
env:
  RELEASE: "1"
ports:
  http: auto
resources:
  cpu: 0.5
  memory: 128Mi
health:
  http: /
  interval: 1s
update:
  max_unavailable: 2
  min_healthy: 0s
  progress_deadline: 2m
  auto_revert: true
