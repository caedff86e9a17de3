# A five-member etcd. Needs `etcd` and `etcdctl` (3.4 or later) on the hosts' PATH.
kind: job
name: etcd
count: 5
command: [sh, start.sh]
env:
  ETCD_SNAPSHOT_COUNT: "10000"
files:
  members.sh:
    template: true
    # Only a member that is starting reads this, so moving one member restarts no other.
    on_change: ignore
    text: |
      members='{% for t in tasks %}etcd-{{ t.index }}=http://{{ t.address }}:{{ t.ports.peer }}{{ "" if loop.last else "," }}{% endfor %}'
      others='{% for t in tasks if t.index != task.index %}{{ t.address }}:{{ t.ports.client }}{{ "" if loop.last else "," }}{% endfor %}'
      state={{ "existing" if task.joining and tasks | length > 1 else "new" }}
  start.sh:
    template: true
    text: |
      set -eu
      data='{{ volumes.data }}/etcd'
      peer='http://{{ host.address }}:{{ ports.peer }}'
      client='http://{{ host.address }}:{{ ports.client }}'
      . ./members.sh
      # If the cluster expects a new member here, the data is that of a removed one, such as a
      # scale-in leaves behind. It is set aside, not deleted.
      if [ -d "$data" ] && [ -n "$others" ] &&
        etcdctl --endpoints "$others" --dial-timeout 1s --command-timeout 1s member list 2>&1 |
        grep -qF "unstarted, , $peer,"; then
        mv "$data" "$data.removed-$(date +%s)"
        state=existing
      fi
      # The controller checks the quorum itself. etcd's stricter check would refuse to replace
      # one lost member while a second is down.
      exec etcd --name 'etcd-{{ task.index }}' --data-dir "$data" \
        --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" \
        --listen-client-urls "$client" --advertise-client-urls "$client" \
        --initial-cluster "$members" \
        --initial-cluster-state "$state" --pre-vote --strict-reconfig-check=false
resources: {cpu: 1, memory: 1Gi}
ports: {client: auto, peer: auto}
volumes:
  # Movable: the other members hold the data, so a lost one may start again empty elsewhere.
  data: {path: /var/lib/etcd, movable: true}
on_host_lost: replace
placement: {max_per_host: 1}
health: {http: /health, port: client, interval: 1s, timeout: 3s, failures: 3}
update: {max_unavailable: 1, min_healthy: 1s}
controller: {builtin: etcd}
