# Every field once, for `tw validate` and for copying from. docs/files.md explains them.
kind: profile
name: database
sysctls: {vm.swappiness: 1, net.core.somaxconn: 8192}
hugepages: {2Mi: 4096}
transparent_hugepages: madvise
cpu: {governor: performance, turbo: false}
filesystem: xfs
kernel_args: [mitigations=auto]
---
kind: entitlement
name: shop
quota: {hosts: 40}
profile: database
require: {type: small}
lend: {keep_hosts: 2, window: "23:00-05:00", recall_deadline: 5m}
backups:
  repository: s3:https://backups.example.com/shop
  secrets: {RESTIC_PASSWORD: backup-password, AWS_ACCESS_KEY_ID: s3-id, AWS_SECRET_ACCESS_KEY: s3-key}
---
kind: entitlement
name: reports
share: shop
quota: {cpu: 32, memory: 128Gi}
private: true
---
kind: entitlement
name: research
opportunistic: true
---
kind: job
name: orders-db
entitlement: shop
image: registry.example.com/postgres:17
user: "999:999"
ports: {sql: 5432}
volumes:
  data:
    path: /var/lib/postgresql/data
    size: 200Gi
    owner: "999:999"
    movable: false
    copy_on_move: true
    backup: {schedule: "15 2 * * *", keep: 14, before: [psql, -c, CHECKPOINT]}
secrets:
  orders-password: {file: /run/secrets/password}
health: {tcp: sql}
stop: {signal: INT, timeout: 2m}
controller: {name: orders-db, timeout: 1m}
on_host_lost: wait
---
kind: job
name: storefront
entitlement: shop
type: service
count: 10
image: registry.example.com/storefront:2.3
command: [/app/serve]
args: [--listen, "${host.address}:${ports.http}", --config, /etc/storefront.ini]
env:
  DATABASE: "${jobs.orders-db.address}:${jobs.orders-db.ports.sql}"
files:
  /etc/storefront.ini:
    template: true
    mode: "0640"
    on_change: {signal: HUP}
    text: |
      worker = {{ task.index }}
      database = {{ jobs["orders-db"].address }}
secrets:
  orders-password: {env: DATABASE_PASSWORD}
discover: [orders-db]
resources: {cpu: 1500m, memory: 2Gi, disk: 5Gi, pids: 1024}
ports: {http: auto, metrics: 9102}
health:
  http: /healthy
  port: http
  interval: 5s
  timeout: 2s
  grace: 1m
  failures: 3
  restart_after: 10m
stop: {signal: TERM, timeout: 20s, delay: 5s}
logs: {max_size: 50Mi, max_files: 5}
update:
  max_unavailable: 20%
  max_surge: 2
  canary: 1
  min_healthy: 15s
  progress_deadline: 5m
  auto_revert: true
placement:
  require: {nic: 25g}
  prefer: {disk: ssd}
  spread: [datacenter, rack]
  max_per_host: 2
  max_per_rack: 6
controller: {builtin: probe, http: /may-stop, port: http}
autoscale:
  min: 6
  max: 60
  metric: cpu
  target: 55%
  forecast: true
  scale_in_after: 20m
  buffer: power_domain
regions:
  - {name: europe, count: 6, bake: 30m}
  - {name: america}
---
kind: job
name: dashboard
entitlement: reports
aliases: [charts]
image: registry.example.com/dashboard:8
network: private
ports: {https: {to: 443, host: 8443}}
workdir: /srv/dashboard
hostname: dashboard-${task.index}
read_only: true
capabilities: {drop: [ALL], add: [IPC_LOCK]}
health: {https: /ready, headers: {Host: reports.example.com}}
liveness: {tcp: https, failures: 10}
---
kind: job
name: recommender
entitlement: research
type: batch
count: 8
command: [python3, fit.py, --rank, "${task.index}"]
resources: {cpu: 12, memory: 48Gi, gpu: 1, gpu_models: [H100]}
gang: true
retries: 3
schedule: "30 1 * * mon-fri"
---
kind: job
name: log-shipper
type: system
image: registry.example.com/log-shipper:5
host_mounts: {/host/logs: /var/log}
placement: {whole_fleet: true}
---
kind: maintenance
name: firmware
selector: {rack: r12}
start: 2030-03-02T01:00:00Z
deadline: 12h
duration: 20m
impact: runtime_state
max_parallel: 4
run: flash-firmware
