"""The gateway: identity, intake, admission, the HTTP API and the run index."""
