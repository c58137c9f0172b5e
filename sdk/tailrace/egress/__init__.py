"""The one way to fetch a URL that a tenant or a model supplied."""

from tailrace.egress.fetching import FetchFailed, FetchOptions, Response, fetch
from tailrace.egress.policy import EgressDenied, EgressPolicy

__all__ = ["EgressDenied", "EgressPolicy", "FetchFailed", "FetchOptions", "Response", "fetch"]
