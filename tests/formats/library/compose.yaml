name: library

x-defaults: &defaults
  restart: unless-stopped
  stop_grace_period: 1m30s
x-env: &env
  TZ: ${TZ_NAME:-Etc/UTC}
  OVERRIDDEN: by the anchor

include:
  - path: search/compose.yaml

services:
  web_app:
    <<: *defaults
    extends: {file: common/base.yaml, service: app}
    image: ${IMAGE}:${TAG}
    command: serve --title "The library" --cost '$$5'
    environment:
      <<: *env
      OVERRIDDEN: by the service
      DATABASE_URL: postgres://app@db:5433/library
      QUOTED: $QUOTED
      LITERAL:
      HASH: ${HASH}
      SEVERAL: ${SEVERAL}
      COLON: ${COLON}
      FORMS: ${EMPTY:-a} ${EMPTY-b} ${NONE-c} ${TAG:+d} ${EMPTY:+e} ${EMPTY+f} ${NONE:-${TAG:?}}
      PROJECT: ${COMPOSE_PROJECT_NAME}
      NOT_A_VARIABLE: 5$ or $1
      DEBUG: true
      CACHE: True
    env_file:
      - app.env
      - {path: raw.env, format: raw}
      - {path: absent.env, required: false}
    ports:
      - 8080:80
      - "127.0.0.1:9000-9001:7000-7001"
      - {name: metrics, target: 9100, published: "9101", protocol: tcp}
      - 6060
    depends_on:
      db: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
      search: {condition: service_started}
    networks:
      front: {aliases: [site]}
    secrets:
      - db_password
      - {source: api-key, target: /etc/library/key}
    configs:
      - {source: motd, target: /etc/motd, mode: 0440}
    deploy:
      replicas: 3
      labels: [tier=front]
      resources:
        limits: {cpus: "0.5", memory: 256M, pids: 200}
      update_config: {parallelism: 2, order: start-first, failure_action: rollback, monitor: 20s}
      placement:
        constraints: [node.labels.disk == ssd]
        max_replicas_per_node: 1

  migrate:
    image: ${IMAGE}:${TAG}
    entrypoint: []
    command: [migrate, --all]
    restart: on-failure:2
    links: ["db:database"]

  db:
    <<: *defaults
    image: postgres:17
    user: 999:999
    hostname: pg
    container_name: Library.DB
    mem_limit: 2gb
    cpus: 1.5
    stop_signal: SIGINT
    environment: [PGPORT=5433, "OPTIONS=a=b c"]
    volumes:
      - db_data:/var/lib/postgresql/data
      - {type: bind, source: ./init, target: /docker-entrypoint-initdb.d, read_only: true}
    healthcheck:
      test: pg_isready -p $$PGPORT
      interval: 1m30s
      start_period: 500ms
      retries: 5
    logging:
      options: {max-size: 5m, max-file: "2"}

  debugger:
    image: busybox
    profiles: [debug]

networks:
  front:
volumes:
  db_data:
secrets:
  db_password: {file: ./password.txt}
  api-key: {environment: API_KEY}
configs:
  motd:
    content: |
      Release ${TAG}
