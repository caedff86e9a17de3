# More work than there are idle hosts. An evicted task queues again, without using up a retry.
kind: job
name: crunch
entitlement: analytics
type: batch
count: 6
command:
  - sh
  - -c
  - for part in $(seq 600); do echo "part $part on ${host.name}"; sleep 1; done
resources: {cpu: 12, memory: 1Gi}
stop: {timeout: 5s}
