# In this folder, with DATABASE_URL set to a PostgreSQL, MySQL or Redis URL:
#
#   docker compose run --rm solocron check --strict && docker compose up --wait
#
# There is no volume, since the store has all that must outlast a container.
name: solocron
services:
  solocron:
    build: ../..
    restart: unless-stopped
    # Must be longer than shutdown_wait plus kill_after in solocron.toml.
    stop_grace_period: 630s
    environment:
      SOLOCRON_CONFIG: /etc/solocron/solocron.toml
      SOLOCRON_FLEET: production
      SOLOCRON_LOCK_STORE: ${DATABASE_URL:?set it to the URL of the store}
    # `up --wait` fails if this does. Compose restarts no unhealthy container; Swarm does, so there use --health.
    healthcheck:
      test: [CMD, solocron, status, --ready]
      interval: 10s
      timeout: 10s
      start_period: 30s
    volumes:
      # Mount the folder: a single-file mount keeps the old file when an editor saves by rename.
      - .:/etc/solocron:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
