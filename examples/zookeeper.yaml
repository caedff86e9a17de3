# A five-member ZooKeeper 3.8. Needs Debian's `zookeeper` package on the hosts.
kind: job
name: zookeeper
count: 5
command: [sh, start.sh]
env:
  CLASSPATH: /usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar
  JVMFLAGS: -Xmx512m -XX:+UseSerialGC
files:
  zoo.cfg:
    template: true
    text: |
      dataDir={{ volumes.data }}/data
      tickTime=1000
      initLimit=30
      syncLimit=10
      autopurge.purgeInterval=1
      admin.enableServer=false
      4lw.commands.whitelist=srvr,conf,mntr,ruok
      standaloneEnabled=false
      reconfigEnabled=true
      {% for t in tasks -%}
      server.{{ t.index + 1 }}={{ t.address }}:{{ t.ports.quorum }}:{{ t.ports.election }}:participant;{{ t.address }}:{{ t.ports.client }}
      {% endfor %}
  start.sh:
    template: true
    text: |
      set -eu
      umask 077
      volume='{{ volumes.data }}'
      # ZooKeeper rewrites its configuration, so it gets a copy. It learns any newer membership
      # from the other members.
      rm -rf "$volume/conf"
      mkdir -p "$volume/conf" "$volume/data"
      cat zoo.cfg > "$volume/conf/zoo.cfg"
      echo {{ task.index + 1 }} > "$volume/data/myid"
      # Only the super user may reconfigure. Its password is made here and never leaves the task.
      login="super:$(head -c 16 /dev/urandom | sha1sum | cut -c 1-32)"
      echo "$login" > "$volume/conf/login"
      digest=$(printf %s "$login" | sha1sum | cut -c 1-40 | tr a-f A-F | basenc -d --base16 | base64)
      exec java $JVMFLAGS "-Dzookeeper.DigestAuthenticationProvider.superDigest=super:$digest" \
        org.apache.zookeeper.server.quorum.QuorumPeerMain "$volume/conf/zoo.cfg"
  reconfig.sh:
    template: true
    text: |
      printf 'addauth digest %s\nreconfig %s\nquit\n' "$(cat '{{ volumes.data }}/conf/login')" "$*" |
        java -Xmx64m -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=error \
          org.apache.zookeeper.ZooKeeperMain -server '{{ host.address }}:{{ ports.client }}'
  health.sh:
    template: true
    text: |
      # A member names its mode only while it is part of a quorum.
      exec 3<> '/dev/tcp/{{ host.address }}/{{ ports.client }}'
      printf srvr >&3
      grep -q '^Mode: ' <&3
resources: {cpu: 1, memory: 1Gi}
ports: {client: auto, quorum: auto, election: auto}
volumes:
  # Movable: the other members hold the data, so a lost one may start again empty elsewhere.
  data: {path: /var/lib/zookeeper, movable: true}
on_host_lost: replace
placement: {max_per_host: 1}
health: {command: [bash, health.sh], interval: 1s, timeout: 3s, failures: 3, grace: 30s}
update: {max_unavailable: 1, min_healthy: 1s}
controller: {builtin: zookeeper, reconfig: [sh, reconfig.sh]}
