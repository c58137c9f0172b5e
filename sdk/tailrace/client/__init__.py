"""Submit, await and follow runs on a deployment, over HTTP."""

from tailrace.client.client import Client

__all__ = ["Client"]
