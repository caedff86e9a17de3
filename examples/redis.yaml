# A Redis primary with two replicas. Needs `redis-server` and `redis-cli` (6.2 or later) on PATH.
# Replicas restart first. The primary then hands its role to one of them, and restarts as a replica.
# Redis takes no password here: add one before it listens on a network that others can reach.
kind: job
name: redis
count: 3
command: [sh, start.sh]
files:
  common.sh:
    template: true
    text: |
      me='{{ host.address }}:{{ ports.redis }}'
      peers='{% for t in tasks if t.index != task.index %}{{ t.address }}:{{ t.ports.redis }} {% endfor %}'
      ask() { node=$1; shift; timeout 2 redis-cli -h "${node%:*}" -p "${node##*:}" "$@" 2>/dev/null | tr -d '\r'; }
      field() { ask "$1" info | sed -n "s/^$2://p"; }
      primary_of() { echo "$(field "$1" master_host):$(field "$1" master_port)"; }
      follow() { ask "$1" replicaof "${2%:*}" "${2##*:}"; ask "$1" config rewrite; }
  start.sh:
    template: true
    text: |
      . ./common.sh
      conf='{{ volumes.data }}/redis.conf'
      primary=
      for peer in $peers; do
        if [ "$(field "$peer" role)" = master ]; then primary=$peer; fi
      done
      if [ -z "$primary" ] && [ -f "$conf" ]; then
        # No primary runs: keep the role that this task had.
        primary=$(sed -n 's/^replicaof \(.*\) /\1:/p' "$conf")
      elif [ -z "$primary" ] && [ -n "$peers" ]; then
      {% if task.joining %}
        # The primary is gone. An empty task must not take its place: the replicas would copy it.
        best=-1
        for peer in $peers; do
          [ "$(field "$peer" master_link_status)" = down ] || { echo "waiting for $peer"; exit 1; }
          offset=$(field "$peer" slave_repl_offset)
          if [ "$offset" -gt "$best" ]; then best=$offset primary=$peer; fi
        done
        {% if not task.replacement %}echo "waiting for a primary"; exit 1{% endif %}
        ask "$primary" replicaof no one
        ask "$primary" config rewrite
        for peer in $peers; do [ "$peer" = "$primary" ] || follow "$peer" "$primary"; done
      {% else %}
        primary='{% if task.index != tasks[0].index %}{{ tasks[0].address }}:{{ tasks[0].ports.redis }}{% endif %}'
      {% endif %}
      fi
      {
        cat redis.conf
        if [ -n "$primary" ]; then echo "replicaof ${primary%:*} ${primary##*:}"; fi
      } > "$conf.new" && mv "$conf.new" "$conf" && exec redis-server "$conf"
  redis.conf:
    template: true
    text: |
      bind {{ host.address }}
      port {{ ports.redis }}
      protected-mode no
      replica-announce-ip {{ host.address }}
      dir "{{ volumes.data }}"
      appendonly yes
      repl-diskless-sync-delay 0
  probe.sh:
    text: |
      . ./common.sh
      case $(ask "$me" info) in
        *loading:1* | *master_link_status:down*) echo '{"syncing": true}' ;;
        *role:master*) echo '{"primary": true}' ;;
        *role:slave*) echo '{}' ;;
        *) exit 127 ;;
      esac
  drain.sh:
    text: |
      . ./common.sh
      if [ "$(field "$me" role)" = master ]; then
        [ "$(field "$me" connected_slaves)" = 0 ] && exit 0
        # Redis pauses writes until a replica has them all, then swaps roles with it.
        ask "$me" failover timeout 5000
      fi
      while [ "$(field "$me" master_failover_state)" = waiting-for-sync ]; do sleep 0.1; done
      [ "$(field "$me" master_link_status)" = up ] || exit 1
      primary=$(primary_of "$me")
      attached=$(ask "$me" info | sed -n 's/^slave[0-9]*:ip=\([^,]*\),port=\([0-9]*\).*/\1:\2/p')
      for peer in $peers $attached; do
        if [ "$(primary_of "$peer")" = "$me" ]; then follow "$peer" "$primary"; fi
      done
      ask "$primary" config rewrite
      [ "$(ask "$me" config rewrite)" = OK ]
resources: {cpu: 1, memory: 1Gi}
ports: {redis: auto}
volumes:
  # Not movable, so only `tw job replace --discard-volume` gives up on a lost host's task. A primary
  # that is merely cut off may still be taking writes.
  data: {path: /var/lib/redis}
placement: {max_per_host: 1}
health: {tcp: redis, interval: 1s}
update: {max_unavailable: 1, min_healthy: 1s}
controller:
  builtin: probe
  command: [sh, probe.sh]
  drain: {command: [sh, drain.sh]}
