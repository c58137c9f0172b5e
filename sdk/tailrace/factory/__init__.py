"""From a labelled issue to a merged pull request. See docs/factory.md.

It uses only the public kit, so whatever it does, a product's own code can do too.
"""

from tailrace.factory.factory import Factory
from tailrace.factory.github import GitHub
from tailrace.factory.jobs import Job, Outcome
from tailrace.factory.prompts import Prompts
from tailrace.factory.tracker import Check, Issue, Pull, Review, Tracker

__all__ = [
    "Check",
    "Factory",
    "GitHub",
    "Issue",
    "Job",
    "Outcome",
    "Prompts",
    "Pull",
    "Review",
    "Tracker",
]
