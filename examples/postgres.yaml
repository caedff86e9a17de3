# PostgreSQL under Patroni: a primary, a synchronous standby and one more replica.
# The hosts need Debian's `patroni`, `python3-etcd` and `postgresql`, or the same programs on PATH.
#
#   openssl rand -hex 24 | tw secret set postgres-password
#   tw apply examples/etcd.yaml examples/postgres.yaml
#   tw exec postgres --task 0 -- sh psql.sh -c 'select pg_is_in_recovery()'
#
# Clients name every task, with `target_session_attrs=read-write`. See docs/postgres.md.
kind: job
name: postgres
count: 3
command: [sh, start.sh]
secrets:
  postgres-password: {file: password, on_change: {command: [sh, reload.sh]}}
files:
  patroni.yml:
    template: true
    text: |
      scope: postgres
      name: postgres-{{ task.index }}
      restapi:
        listen: {{ host.address }}:{{ ports.api }}
        connect_address: {{ host.address }}:{{ ports.api }}
      bootstrap:
        # Patroni reads this once. Change it later with `patronictl edit-config`.
        dcs:
          ttl: 30
          loop_wait: 2
          retry_timeout: 10
          synchronous_mode: true
          failsafe_mode: true
          postgresql: {use_pg_rewind: true}
        initdb: [data-checksums, encoding: UTF8]
      postgresql:
        listen: {{ host.address }}:{{ ports.postgres }}
        connect_address: {{ host.address }}:{{ ports.postgres }}
        data_dir: {{ volumes.data }}/postgres
        pgpass: {{ scratch.run }}/pgpass
        basebackup: {checkpoint: fast}
        # Patroni needs no password for its own server, so a new one cannot lock it out.
        use_unix_socket: true
        use_unix_socket_repl: true
        pg_hba:
          - local all all trust
          - local replication all trust
          - host all all all scram-sha-256
          - host replication replicator all scram-sha-256
      watchdog: {mode: "off"}
  etcd-hosts:
    template: true
    # A running Patroni learns of etcd's members from etcd.
    on_change: ignore
    text: "{% for t in jobs.etcd.tasks %}{{ t.address }}:{{ t.ports.client }}{{ '' if loop.last else ',' }}{% endfor %}"
  common.sh:
    template: true
    text: |
      set -eu
      umask 077
      PATH="$(ls -dv /usr/lib/postgresql/*/bin 2>/dev/null | tail -n 1):$PATH"
      run='{{ scratch.run }}' data='{{ volumes.data }}/postgres'
      # A socket's path must be short, so it is not in the scratch folder.
      export PGHOST='/tmp/postgres-{{ host.address }}-{{ ports.postgres }}' PGPORT={{ ports.postgres }}
      configure() {
        password="'$(sed "s/'/''/g" password)'"
        cat patroni.yml > "$run/1.yml"
        cat > "$run/2.yml" <<END
      restapi: {authentication: {username: patroni, password: $password}}
      postgresql:
        parameters: {unix_socket_directories: $PGHOST}
        authentication:
          superuser: {username: postgres, password: $password}
          replication: {username: replicator, password: $password}
      END
      }
  start.sh:
    text: |
      trap exit WINCH
      . ./common.sh
      mkdir -p "$PGHOST"
      [ -O "$PGHOST" ] || { echo "$PGHOST belongs to another user"; exit 1; }
      configure
      # Patroni 3.0 corrupts a copy of the primary that has never been started, so it gets a new one.
      if [ -e "$data/backup_label" ]; then
        rm -rf "$data.unstarted"
        mv "$data" "$data.unstarted"
      fi
      export PATRONI_ETCD3_HOSTS="$(cat etcd-hosts)"
      # PostgreSQL refuses to be root, which tasks are on a dev stack that root has started.
      [ "$(id -u)" != 0 ] || set -- unshare --map-user=65534 --map-group=65534
      "$@" patroni "$run" &
      echo $! > "$run/pid"
      trap 'trap "" WINCH TERM; kill $!' WINCH TERM
      # A signal ends the first wait.
      wait $! || wait $!
  reload.sh:
    text: |
      . ./common.sh
      configure
      kill -HUP "$(cat "$run/pid")"
  psql.sh:
    text: |
      . ./common.sh
      exec psql -U postgres "$@"
resources: {cpu: 1, memory: 1Gi}
ports: {postgres: auto, api: auto}
scratch: {run: /run/patroni}
volumes:
  # Movable: a member that starts empty elsewhere copies the primary's data.
  data: {path: /var/lib/postgresql, movable: true}
on_host_lost: replace
placement: {max_per_host: 1}
health: {http: /readiness, port: api, interval: 1s, timeout: 3s, failures: 3}
# Every process gets the stop signal, and PostgreSQL can hang if all of its processes get TERM at once.
# They ignore WINCH, and start.sh then sends TERM to Patroni alone.
stop: {signal: WINCH, timeout: 2m}
update: {max_unavailable: 1, min_healthy: 1s}
controller: {builtin: patroni, auth: {user: patroni, password: postgres-password}}
