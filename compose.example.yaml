# An OpenClaw gateway with Clawback. See docs/install.md.
services:
  openclaw-gateway:
    build:
      context: .
      dockerfile: Dockerfile.ace
      args:
        OPENCLAW_IMAGE: ${OPENCLAW_IMAGE:-openclaw:base}
    image: openclaw:clawback
    restart: unless-stopped
    command: ["openclaw", "gateway", "run", "--bind", "lan", "--port", "18789"]
    ports:
      - "127.0.0.1:18789:18789"
    environment:
      OPENCLAW_GATEWAY_TOKEN: ${OPENCLAW_GATEWAY_TOKEN:?Set a long random token}
      TZ: ${TZ:-UTC}
      # Each is passed on only if it is set. Without ACE_MODEL, Clawback uses the agent's own model.
      ACE_MODEL:
      ANTHROPIC_API_KEY:
      OPENROUTER_API_KEY:
      AWS_BEARER_TOKEN_BEDROCK:
      LITELLM_API_KEY:
    volumes:
      - openclaw-state:/home/node/.openclaw

volumes:
  openclaw-state:
