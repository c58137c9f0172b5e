"""Submit, await and follow runs on a deployment, over HTTP."""

from tailrace.client.client import Client, StillRunning

__all__ = ["Client", "StillRunning"]
