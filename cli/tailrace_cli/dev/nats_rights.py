"""All that each NATS user may reach. The gateway owns the services' account, and has no list."""

from typing import Literal, NamedTuple

from tailrace.bus.control import SWITCHES
from tailrace.bus.remote import CHECK, RESERVE, SETTLED
from tailrace_schemas import subjects

_CONSUMER_INFO = "_tailrace.consumer-info"
_LOOKUP = "_tailrace.lookup"
_JS = "$JS.API"


class Shared(NamedTuple):
    """A subject of the services' account that another account may send to, or hear."""

    kind: Literal["service", "stream"]
    subject: str
    local_name: str | None = None

    @property
    def is_pull(self) -> bool:
        return self.subject.startswith(f"{_JS}.CONSUMER.MSG.NEXT.")


def shared_with_tenant(tenant: str) -> list[Shared]:
    return [
        Shared("service", subjects.intake(tenant), subjects.TASKS),
        Shared("stream", subjects.live(tenant, ">"), f"{subjects.TENANT_PREFIX}.>"),
        Shared("service", subjects.lookup(tenant, ">"), f"{_LOOKUP}.>"),
        Shared("service", _info(tenant), f"{_CONSUMER_INFO}.*"),
        *_consuming(subjects.results_stream(tenant), "*"),
    ]


def renamed_for_tenant(tenant: str) -> dict[str, str]:
    """The server itself answers all of $JS.API in an account without JetStream, with an error that
    would race the real answer. Renamed on arrival, a request reaches the services alone."""
    results = subjects.results_stream(tenant)
    return {
        _info(tenant): _CONSUMER_INFO + ".{{wildcard(1)}}",
        # The gateway answers these, never JetStream: the first with the tenant's one stream, and
        # the rest with how to add a consumer.
        f"{_JS}.STREAM.NAMES": f"{_LOOKUP}.NAMES",
        f"{_JS}.CONSUMER.CREATE.{results}": f"{_LOOKUP}.CREATE",
        f"{_JS}.CONSUMER.CREATE.{results}.>": f"{_LOOKUP}.CREATE.>",
        f"{_JS}.CONSUMER.DURABLE.CREATE.{results}.>": f"{_LOOKUP}.CREATE.>",
    }


def shared_with_pool(pool: str) -> list[Shared]:
    return [
        *_consuming(subjects.work_stream(pool), pool),
        Shared("stream", subjects.evict(pool)),
        Shared("stream", subjects.proxy_knock(pool, "*")),
        Shared("stream", subjects.changed(SWITCHES)),
        Shared("service", subjects.from_pool(pool, ">")),
        # Only a name with the run's seal in it, or a random one, is ever read back.
        Shared("service", subjects.journal("*", "*", "*")),
        Shared("service", subjects.chunk(subjects.PAYLOADS_BUCKET, "*", "*")),
        Shared("service", subjects.chunk(subjects.TRANSIT_BUCKET, "*", "*")),
    ]


def service_rights(service: str, partitions: int) -> dict[str, list[str]]:
    """The subjects on which the guardrail, the ledger or memory may publish and subscribe."""
    journals = [subjects.journal_stream(partition) for partition in range(partitions)]
    transit, payloads = f"OBJ_{subjects.TRANSIT_BUCKET}", f"OBJ_{subjects.PAYLOADS_BUCKET}"
    calls, policies = subjects.call(service, "*"), subjects.changed("policies")
    subscribe = [f"{subjects.inbox(service)}.>", calls, subjects.from_pool("*", calls)]
    publish = [
        subjects.inbox(">"),
        "_R_.>",  # Answers to other accounts.
        f"{_JS}.STREAM.INFO.{journals[0]}",
        *_each("STREAM.MSG.GET", f"KV_{subjects.SEAL_BUCKET}", transit),
        *_each("STREAM.PURGE", transit),
        subjects.chunk(subjects.TRANSIT_BUCKET, "*", "*"),
    ]
    if service == "guardrail":
        subscribe.append(policies)
        publish.append(policies)
    elif service == "ledger":
        publish += [
            *_each("STREAM.MSG.GET", *journals, payloads),
            *_each("STREAM.INFO", *journals[1:]),
            *_each("CONSUMER.CREATE", *journals),
            *_each("CONSUMER.MSG.NEXT", *(f"{journal}.*" for journal in journals)),
            subjects.outbox_alerts("*"),
            subjects.call("ledger", "hurry"),
        ]
    elif service == "memory":  # It journals each paid embedding call, as a run of its own.
        publish += [
            *_each("STREAM.MSG.GET", *journals),
            *_each("STREAM.PURGE", *journals),
            subjects.journal("*", "*", "*"),
            RESERVE.subject,
            SETTLED.subject,
            CHECK.subject,
        ]
    return {"publish": publish, "subscribe": subscribe}


def _each(operation: str, *streams: str) -> list[str]:
    return [f"{_JS}.{operation}.{stream}" for stream in streams]


def _consuming(stream: str, consumer: str) -> list[Shared]:
    # Spelt out, since with ">" the newer form of ack would match other streams' older form.
    position = "*.*.*.*.*"
    return [
        Shared("service", f"{_JS}.CONSUMER.MSG.NEXT.{stream}.{consumer}"),
        Shared("service", f"$JS.ACK.{stream}.{consumer}.{position}"),
        Shared("service", f"$JS.ACK.*.*.{stream}.{consumer}.{position}"),
    ]


def _info(tenant: str) -> str:
    return f"{_JS}.CONSUMER.INFO.{subjects.results_stream(tenant)}.*"
