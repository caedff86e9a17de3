# A three-member etcd whose members find each other by name. The image needs `etcd` and a shell.
# Other private tasks of the entitlement reach it as etcd:2379. Moving a member restarts no other.
kind: job
name: etcd
count: 3
image: registry.example.com/etcd:3.5
network: private
ports:
  client: {to: 2379}
  peer: {to: 2380}
command: [sh, /start.sh]
files:
  /start.sh:
    template: true
    text: |
      name=etcd-{{ task.index }}
      exec etcd --name $name --data-dir /data/etcd \
        --listen-peer-urls http://0.0.0.0:2380 --initial-advertise-peer-urls http://$name:2380 \
        --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://$name:2379 \
        --initial-cluster etcd-0=http://etcd-0:2380,etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380 \
        --initial-cluster-state {{ "existing" if task.joining else "new" }} \
        --pre-vote --strict-reconfig-check=false
resources: {cpu: 1, memory: 1Gi}
volumes:
  data: {path: /data, movable: true}
health: {http: /health, port: client, interval: 1s, timeout: 3s, failures: 3}
update: {max_unavailable: 1, min_healthy: 1s}
controller: {builtin: etcd}
