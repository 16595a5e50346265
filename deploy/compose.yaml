# A real federation runs each service on its owner's machine. docs/how-to/deployment.md has the steps.
name: blindsum

x-blindsum: &blindsum
  image: blindsum:0.1.0
  # The image is yours: never take a stranger's of the same name.
  pull_policy: never
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  logging:
    driver: local

services:
  coordinator:
    <<: *blindsum
    image: blindsum-coordinator:0.1.0
    # Change --memory-gb and the memory limit together.
    command: ["blindsum", "server", "run", "/var/lib/blindsum/coordinator", "--json", "--memory-gb", "8"]
    mem_limit: 8g
    environment:
      PGPASSWORD: ${BLINDSUM_DATABASE_PASSWORD:-}
    ports: ["8443:8443"]
    volumes: ["coordinator:/var/lib/blindsum"]
    networks:
      # A site in this project dials the name in its invite.
      default:
        aliases: ["${BLINDSUM_HOST:-coordinator}"]
      database:
    depends_on:
      postgres:
        condition: service_healthy
        required: false
    healthcheck:
      test: ["CMD", "blindsum", "server", "probe", "/var/lib/blindsum/coordinator"]
      interval: 30s
      timeout: 15s
      start_period: 60s

  site:
    <<: *blindsum
    command: ["blindsum", "client", "run", "/var/lib/blindsum/site", "--json"]
    volumes:
      - site:/var/lib/blindsum
      - ${BLINDSUM_DATA:-./data}:/data:ro
    # PyTorch's loader processes pass batches through shared memory.
    shm_size: 1gb
    mem_limit: 12g
    healthcheck:
      test: ["CMD", "blindsum", "client", "check", "/var/lib/blindsum/site"]
      interval: 2m
      timeout: 60s
      start_period: 60s

  postgres:
    profiles: [postgres]
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: blindsum
      # PostgreSQL refuses to start while this is empty.
      POSTGRES_PASSWORD: ${BLINDSUM_DATABASE_PASSWORD:-}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "localhost", "--username", "blindsum"]
      interval: 5s

networks:
  database:
    internal: true

# These hold keys and ledgers. They are external, so that `down --volumes` leaves them.
volumes:
  coordinator: {external: true, name: blindsum_coordinator}
  site: {external: true, name: blindsum_site}
  postgres: {external: true, name: blindsum_postgres}
