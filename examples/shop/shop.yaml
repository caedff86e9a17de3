# A web app that keeps orders in PostgreSQL and counts them in Redis, all from stock images.
#
#   openssl rand -hex 24 | tw secret set shop-db-password
#   tw apply examples/shop/shop.yaml
#   tw endpoints shop-web
#   curl -d teapot http://ADDRESS:PORT/orders
kind: job
name: shop-db
image: postgres:17
args: [postgres, -c, "listen_addresses=${host.address}"]
env:
  POSTGRES_USER: shop
  POSTGRES_PASSWORD_FILE: /run/secrets/password
  # Tasks share their host's loopback, which the image would let in without a password.
  POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
  PGPORT: ${ports.pg}
user: postgres
secrets:
  shop-db-password: {file: /run/secrets/password}
resources: {cpu: 2, memory: 1Gi}
ports: {pg: auto}
volumes:
  data: {path: /var/lib/postgresql/data, size: 10Gi}
health: {command: [pg_isready, --host, "${host.address}"], interval: 1s, timeout: 5s, grace: 1m}
# PostgreSQL's fast shutdown. After TERM it would wait for its clients to leave.
stop: {signal: INT}
---
kind: job
name: shop-cache
image: redis:7
args: [--bind, "${host.address}", --port, "${ports.redis}", --appendonly, "yes",
       --protected-mode, "no"]
user: redis
resources: {cpu: 1, memory: 256Mi}
ports: {redis: auto}
volumes:
  data: {path: /data, size: 1Gi}
health: {tcp: redis, interval: 1s}
---
kind: job
name: shop-web
count: 2
image: python:3.12-slim
# An image of your own would have the app and its driver in it already.
command:
  - sh
  - -c
  - python3 -c 'import psycopg' 2>/dev/null || pip install -q 'psycopg[binary]'; exec python3 /app.py
env:
  ADDRESS: ${host.address}
  PORT: ${ports.http}
  PGHOST: ${jobs.shop-db.address}
  PGPORT: ${jobs.shop-db.ports.pg}
  PGUSER: shop
  REDIS_HOST: ${jobs.shop-cache.address}
  REDIS_PORT: ${jobs.shop-cache.ports.redis}
secrets:
  shop-db-password: {env: PGPASSWORD}
resources: {cpu: 1, memory: 256Mi}
ports: {http: auto}
health: {http: /orders, interval: 1s, timeout: 5s, grace: 1m}
update: {max_unavailable: 1}
stop: {delay: 3s}
files:
  /app.py:
    text: |
      import json, signal, socket, sys
      from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
      from os import environ

      import psycopg

      TABLE = "CREATE TABLE IF NOT EXISTS orders (id serial PRIMARY KEY, item text)"

      def count(more):
          with socket.create_connection((environ["REDIS_HOST"], environ["REDIS_PORT"]), 5) as redis:
              redis.sendall(b"INCRBY orders %d\r\n" % more)
              return int(redis.makefile().readline()[1:])

      class Shop(BaseHTTPRequestHandler):
          def do_GET(self):
              self.answer(None)

          def do_POST(self):
              self.answer(self.rfile.read(int(self.headers["Content-Length"])).decode())

          def answer(self, item):
              try:
                  with psycopg.connect(connect_timeout=5) as db:
                      db.execute(TABLE)
                      if item:
                          db.execute("INSERT INTO orders (item) VALUES (%s)", [item])
                      rows = db.execute("SELECT item FROM orders ORDER BY id").fetchall()
                  body = {"orders": [row[0] for row in rows], "counted": count(bool(item))}
              except (psycopg.Error, OSError) as error:
                  return self.send_error(503, explain=str(error))
              self.send_response(200)
              self.send_header("Content-Type", "application/json")
              self.end_headers()
              self.wfile.write(json.dumps(body).encode())

      # Process 1 gets only the signals that it handles.
      signal.signal(signal.SIGTERM, lambda *_: sys.exit())
      ThreadingHTTPServer((environ["ADDRESS"], int(environ["PORT"])), Shop).serve_forever()
