# Three NATS nodes, and as many workers as you ask for:
#
#   printf 'NATS_PASSWORD=%s\nNATS_ROUTE_PASSWORD=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) >> .env
#   docker compose up --build --scale worker=3
#
# TROUPER_APP names another app than examples/support.py, as a path in this folder.
name: trouper

x-node: &node
  image: nats:2.10.27-alpine
  command: [nats-server, --config, /etc/nats/nats.conf]
  restart: unless-stopped
  healthcheck:
    test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    timeout: 3s
    retries: 5
    start_period: 60s

x-node-environment: &node-environment
  # On several threads, a race at start leaves about one 2.10.27 node in sixty healthy but unable to vote.
  GOMAXPROCS: "1"
  # The inner quotes are for NATS, which reads each value as configuration.
  NATS_LISTEN: "'0.0.0.0:4222'"
  NATS_MONITOR: "'127.0.0.1:8222'"
  NATS_STORE: "'/data'"
  NATS_USER: "'${NATS_USER:-trouper}'"
  NATS_PASSWORD: "'${NATS_PASSWORD:?choose a password for clients, without a single quote}'"
  NATS_ROUTE_LISTEN: "'0.0.0.0:6222'"
  NATS_ROUTE_PASSWORD: "'${NATS_ROUTE_PASSWORD:?choose a password for the nodes, of letters and digits}'"
  NATS_ROUTES: >-
    ['nats://route:${NATS_ROUTE_PASSWORD:-}@nats-1:6222',
    'nats://route:${NATS_ROUTE_PASSWORD:-}@nats-2:6222',
    'nats://route:${NATS_ROUTE_PASSWORD:-}@nats-3:6222']

services:
  nats-1:
    <<: *node
    environment: {<<: *node-environment, NATS_NODE: nats-1}
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats-1:/data", "./deploy/nats.conf:/etc/nats/nats.conf:ro"]

  nats-2:
    <<: *node
    environment: {<<: *node-environment, NATS_NODE: nats-2}
    ports: ["127.0.0.1:4223:4222"]
    volumes: ["nats-2:/data", "./deploy/nats.conf:/etc/nats/nats.conf:ro"]

  nats-3:
    <<: *node
    environment: {<<: *node-environment, NATS_NODE: nats-3}
    ports: ["127.0.0.1:4224:4222"]
    volumes: ["nats-3:/data", "./deploy/nats.conf:/etc/nats/nats.conf:ro"]

  worker:
    build: .
    init: true
    restart: unless-stopped
    command: ["${TROUPER_APP:-examples/support.py}"]
    environment:
      NATS_URL: nats://nats-1:4222,nats://nats-2:4222,nats://nats-3:4222
      NATS_USER: ${NATS_USER:-trouper}
      NATS_PASSWORD: ${NATS_PASSWORD:?choose a password for clients, without a single quote}
      OPENAI_API_KEY:  # Passed on if it is set. Add whatever else your app needs.
    depends_on:
      nats-1: {condition: service_healthy}
      nats-2: {condition: service_healthy}
      nats-3: {condition: service_healthy}
    stop_grace_period: 45s  # A worker drains for up to 30 s.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 30s

volumes:
  nats-1:
  nats-2:
  nats-3:
