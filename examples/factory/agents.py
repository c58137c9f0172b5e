"""Issues labelled `factory` in one repository become merged pull requests."""

from tailrace import Budget
from tailrace.factory import Factory, GitHub

factory = Factory(
    "factory",
    GitHub("acme/shop", secret="github-token"),
    checks=["python3 -m unittest"],
    budget=Budget(usd="10"),
    at_once=2,
)
