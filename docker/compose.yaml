# AGENTSPEC_KEY=$(openssl rand -hex 24) docker compose -f docker/compose.yaml up
name: agentspec

services:
  agentspec:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: ${AGENTSPEC_IMAGE:-cpu}
    init: true
    restart: unless-stopped
    stop_grace_period: 35s
    ports: ["127.0.0.1:8000:8000"]
    environment:
      AGENTSPEC_API_KEYS: ${AGENTSPEC_KEY:?Set it to a key of 16 or more characters}
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://phoenix:6006/v1/traces
    volumes:
      - ./agentspec.toml:/home/agentspec/agentspec.toml:ro
      - cache:/home/agentspec/.cache
    depends_on: [redis, phoenix]

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes"]
    restart: unless-stopped
    volumes: ["redis:/data"]

  phoenix:
    image: arizephoenix/phoenix:latest
    ports: ["127.0.0.1:6006:6006"]

  prometheus:
    image: prom/prometheus:latest
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    secrets: [agentspec_key]

  grafana:
    image: grafana/grafana:latest
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${AGENTSPEC_KEY}
    volumes:
      - ./grafana/source.yml:/etc/grafana/provisioning/datasources/source.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/dashboards.yml:ro
      - ./grafana/agentspec.json:/etc/grafana/dashboards/agentspec.json:ro

secrets:
  agentspec_key:
    environment: AGENTSPEC_KEY

volumes:
  cache:
  redis:
