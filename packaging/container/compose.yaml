# docker compose -f packaging/container/compose.yaml up
name: solocron
services:
  solocron:
    build: ../..
    restart: unless-stopped
    # Longer than shutdown_wait and kill_after in solocron.toml together.
    stop_grace_period: 630s
    environment:
      SOLOCRON_STATE_DIR: /state
    volumes:
      # The folder, because a mount of one file does not follow an editor's save.
      - .:/etc/solocron:ro
      - state:/state
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  state:
