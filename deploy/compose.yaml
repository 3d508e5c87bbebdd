# With WATCHLEARN_TOKEN and REDIS_PASSWORD set: docker compose up --build --scale worker=8
name: watchlearn

x-instance: &instance
  image: watchlearn
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 15s
  init: true
  cap_drop: [ALL]
  environment:
    WATCHLEARN_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to letters and digits}@redis:6379
    WATCHLEARN_TOKEN: ${WATCHLEARN_TOKEN:?set it to a long random string}
  depends_on:
    redis: {condition: service_healthy}

x-healthcheck: &healthcheck
  interval: 20s
  timeout: 15s
  start_period: 30s

services:
  redis:
    image: valkey/valkey:9
    restart: unless-stopped
    command:
      - valkey-server
      - --requirepass
      - ${REDIS_PASSWORD:?}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory
      - ${REDIS_MEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes: ["data:/data"]
    healthcheck:
      test: [CMD-SHELL, "valkey-cli ping | grep -q PONG"]
      interval: 2s
      retries: 150

  gateway:
    <<: *instance
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [gateway, --host, 0.0.0.0]
    ports: ["${LISTEN:-127.0.0.1}:8470:8470"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8470/readyz').raise_for_status()"]

  control:
    <<: *instance
    command: [control, --host, 0.0.0.0, --grpc-port, "8471", --advertise, control, --beside-gateway]
    ports: ["${LISTEN:-127.0.0.1}:8471:8471"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, watchlearn, health, control]

  worker:
    <<: *instance
    command: [worker, --workers, "1"]
    deploy: {replicas: 2}
    healthcheck:
      <<: *healthcheck
      test: [CMD, watchlearn, health, worker]

volumes:
  data:
