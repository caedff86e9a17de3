# A region's control plane on one machine. docs/install.md has the steps:
#
#   deploy/compose/prepare tw.example.com     # writes .env and tls/
#   docker compose up --detach --wait
#   docker compose run --rm migrate bootstrap # prints the first admin token
name: opentwine

x-opentwine: &opentwine
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-settings: &settings
  TW_DATABASE_URL: postgresql://opentwine:${TW_DATABASE_PASSWORD:?run deploy/compose/prepare}@postgres:5432/opentwine
  TW_SECRET_KEY: ${TW_SECRET_KEY:?run deploy/compose/prepare}
  TW_OLD_SECRET_KEY: ${TW_OLD_SECRET_KEY:-}
  TW_REGION: ${TW_REGION:-local}
  TW_TEMPORAL_SERVER: temporal:7233
  TW_TEMPORAL_NAMESPACE: opentwine
  TW_TEMPORAL_UI_URL: http://127.0.0.1:8233
  TW_LOG_FORMAT: json

x-service: &service
  <<: *opentwine
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}
    temporal-namespace: {condition: service_completed_successfully}

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 60s

x-server: &server
  <<: *service
  command: [server]
  secrets: [tls-cert, tls-key]
  healthcheck: {<<: *check, test: [CMD, tw, health, server]}

x-server-settings: &server-settings
  <<: *settings
  TW_TLS_CERT: /run/secrets/tls-cert
  TW_TLS_KEY: /run/secrets/tls-key

# Both serve one shard, so either may die. Another TW_SHARD adds a shard.
x-scheduler: &scheduler
  <<: *service
  command: [scheduler]
  environment: {<<: *settings, TW_SHARD: shard-1}
  healthcheck: {<<: *check, test: [CMD, tw, health, scheduler]}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, max_connections=300, -c, shared_buffers=512MB]
    shm_size: 512m
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/compose/prepare}
      TW_DATABASE_PASSWORD: ${TW_DATABASE_PASSWORD:?run deploy/compose/prepare}
      TEMPORAL_DATABASE_PASSWORD: ${TEMPORAL_DATABASE_PASSWORD:?run deploy/compose/prepare}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./deploy/compose/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    # Over TCP, which stays closed until the first start has made the databases.
    healthcheck: {<<: *check, test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]}

  temporal-schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /temporal-schema]
    environment:
      SQL_PASSWORD: ${TEMPORAL_DATABASE_PASSWORD:?run deploy/compose/prepare}
    volumes: ["./deploy/compose/temporal-schema:/temporal-schema:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  # Whoever reaches this is an admin, so it publishes no port.
  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${TEMPORAL_DATABASE_PASSWORD:?run deploy/compose/prepare}
      BIND_ON_IP: 0.0.0.0
      # Cannot be changed after the first start.
      NUM_HISTORY_SHARDS: "128"
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/opentwine.yaml
    volumes: ["./deploy/compose/temporal.yaml:/etc/temporal/opentwine.yaml:ro"]
    healthcheck: {<<: *check, test: [CMD, nc, -z, 127.0.0.1, "7233"]}
    depends_on:
      temporal-schema: {condition: service_completed_successfully}

  temporal-namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /temporal-namespace]
    environment: {TEMPORAL_ADDRESS: "temporal:7233", TEMPORAL_NAMESPACE: opentwine}
    volumes: ["./deploy/compose/temporal-namespace:/temporal-namespace:ro"]
    depends_on:
      temporal: {condition: service_healthy}

  # It has no sign-in and shows every team's jobs: read-only, and for this machine alone.
  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: opentwine
      TEMPORAL_DISABLE_WRITE_ACTIONS: "true"
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal: {condition: service_healthy}

  migrate:
    <<: *opentwine
    command: [migrate]
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}

  # Agents are told the gateway's port by the server, so ports are the same inside and outside.
  server-1:
    <<: *server
    environment: {<<: *server-settings, TW_LISTEN: "0.0.0.0:7700", TW_GATEWAY_LISTEN: "0.0.0.0:7701"}
    ports: ["7700:7700", "7701:7701"]

  server-2:
    <<: *server
    environment: {<<: *server-settings, TW_LISTEN: "0.0.0.0:7710", TW_GATEWAY_LISTEN: "0.0.0.0:7711"}
    ports: ["7710:7710", "7711:7711"]

  scheduler-1: *scheduler
  scheduler-2: *scheduler

secrets:
  tls-cert: {file: ./tls/server.crt}
  tls-key: {file: ./tls/server.key}

volumes:
  postgres:
