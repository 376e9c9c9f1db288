"""Model clients on httpx. Nothing here knows of NATS."""
