"""The dashboard's and the alerts' queries, and the series that they ask for."""

import json

import promql_parser
import yaml

from tests.deploy.chart import CHART

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
[_GROUP] = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
ALERTS = _GROUP["rules"]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
QUERIES = [each["expr"].replace("$__rate_interval", "5m") for each in (*ALERTS, *TARGETS)]


def nodes(query, kind):
    found = []
    promql_parser.walk(promql_parser.parse(query), pre_visit=found.append)
    return [node for node in found if isinstance(node, kind)]


def selectors(expression):
    """Each metric's name, with its matchers."""
    found = nodes(expression, promql_parser.VectorSelector | promql_parser.MatrixSelector)
    plain = (getattr(node, "vector_selector", node) for node in found)
    return [(each.name, each.matchers.matchers) for each in plain]
