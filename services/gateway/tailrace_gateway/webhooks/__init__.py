"""Webhooks: signed requests that start runs, and what goes back out when runs end or ask."""
