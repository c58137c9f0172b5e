"""What KEDA and its autoscaler would make of a ScaledObject, after KEDA's source."""

import json
import math
from typing import Literal
from urllib.parse import urlencode

from msgspec import Struct, convert

from tests.deploy.kubelet import get


class Strict(Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class JetStream(Strict):
    nats_server_monitoring_endpoint: str
    account: str
    stream: str
    consumer: str
    lag_threshold: str = "10"
    activation_lag_threshold: str = "0"


class Memory(Strict):
    value: str
    container_name: str


class Trigger(Strict, tag_field="type", kw_only=True):
    metric_type: Literal["AverageValue", "Utilization"] | None = None


class LagTrigger(Trigger, tag="nats-jetstream"):
    metadata: JetStream


class MemoryTrigger(Trigger, tag="memory"):
    metadata: Memory


class Fallback(Strict):
    failure_threshold: int
    replicas: int
    behavior: Literal["static", "currentReplicasIfHigher"] = "static"


class Target(Strict):
    name: str


class Scaling(Strict):
    scale_target_ref: Target
    triggers: list[LagTrigger | MemoryTrigger]
    min_replica_count: int = 0
    max_replica_count: int = 100
    polling_interval: int = 30
    cooldown_period: int = 300
    fallback: Fallback | None = None

    def __post_init__(self):
        # As the admission webhook of 2.17.0 does, which knows no default.
        if self.fallback and "AverageValue" not in [each.metric_type for each in self.triggers]:
            raise ValueError("a trigger has to have the `AverageValue` type for the fallback")

    @property
    def queues(self):
        return [each.metadata for each in self.triggers if isinstance(each, LagTrigger)]

    def replicas_for(self, lag):
        """Once the cooldown has passed."""
        [queue] = self.queues
        is_active = lag > int(queue.activation_lag_threshold)
        wanted = math.ceil(lag / int(queue.lag_threshold)) if is_active else 0
        return max(self.min_replica_count, min(wanted, self.max_replica_count))


def scaling(scaled_object):
    return convert(scaled_object["spec"], Scaling)


def lag(queue, nodes):
    """`nodes` stands for the headless service's DNS: each pod's monitoring address, by its name."""
    query = urlencode({"acc": queue.account, "consumers": "true", "config": "true"})
    for node, address in nodes.items():
        answer = json.loads(get(f"http://{address}/jsz?{query}")[1])
        consumers = (
            consumer
            for account in answer.get("account_details", ())
            if queue.account in (account["id"], account["name"])
            for stream in account.get("stream_detail", ())
            if stream["name"] == queue.stream
            for consumer in stream.get("consumer_detail", ())
            if consumer["name"] == queue.consumer
        )
        for consumer in consumers:
            if consumer["cluster"].get("leader") == node:  # A follower's counts are wrong.
                return consumer["num_pending"] + consumer["num_ack_pending"]
    raise AssertionError(f"leader node not found for consumer {queue.consumer}")
