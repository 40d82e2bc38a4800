# LOZENGE_API_KEY=... docker compose -f deploy/compose.yaml up
services:
  lozenge:
    build:
      context: ..
      args:
        DEVICE: cpu  # for a GPU: cuda, and add `gpus: all` to the service
    environment:
      LOZENGE_API_KEY: ${LOZENGE_API_KEY:?choose a key for clients to send}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - data:/data
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    stop_grace_period: 90s
    restart: unless-stopped

volumes:
  data:
