# nginx in front of a web service. Needs `nginx` and `python3` on the hosts' PATH.
# Restart, scale or move `backend`: nginx reloads, and no request fails.
kind: job
name: backend
count: 3
command: [python3, -m, http.server, --bind, "${host.address}", "${ports.http}"]
ports: {http: auto}
health: {http: /}
update: {max_unavailable: 1, min_healthy: 1s}
---
kind: job
name: proxy
command: [nginx, -p, ., -c, nginx.conf, -e, stderr]
ports: {http: auto}
health: {http: /up}
stop: {signal: QUIT}
files:
  nginx.conf:
    template: true
    on_change: {signal: HUP}
    text: |
      daemon off;
      pid nginx.pid;
      events {}
      http {
        access_log off;
        {% for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"] -%}
        {{ kind }}_temp_path {{ kind }};
        {% endfor %}
        upstream backend {
          {% for t in jobs.backend.healthy -%}
          server {{ t.address }}:{{ t.ports.http }};
          {% else -%}
          # nginx refuses an upstream that has no server.
          server 127.0.0.1:1 down;
          {% endfor %}
        }
        server {
          listen {{ host.address }}:{{ ports.http }};
          location = /up { return 200; }
          location / { proxy_pass http://backend; }
        }
      }
