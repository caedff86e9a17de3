# A stateful job on hosts that are tuned for it. Each start appends a line to the task's volume.
# No task is restarted until a controller named `store` runs and approves it.
kind: profile
name: low-latency
sysctls:
  net.core.somaxconn: 8192
---
kind: entitlement
name: storage
profile: low-latency
quota:
  hosts: 5
---
kind: job
name: store
entitlement: storage
count: 3
command: [sh, -c, "date >> ${volumes.data}/starts; exec sleep 86400"]
resources:
  cpu: 2
  memory: 4Gi
volumes:
  data:
    path: /data
placement:
  max_per_host: 1
update:
  max_unavailable: 1
controller:
  name: store
