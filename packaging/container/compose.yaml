# docker compose -f packaging/container/compose.yaml up
name: solocron
services:
  solocron:
    build: ../..
    restart: unless-stopped
    # Must be longer than shutdown_wait plus kill_after in solocron.toml.
    stop_grace_period: 630s
    environment:
      SOLOCRON_STATE_DIR: /state
    volumes:
      # Mount the folder: a single-file mount keeps the old file when an editor saves by rename.
      - .:/etc/solocron:ro
      - state:/state
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  state:
