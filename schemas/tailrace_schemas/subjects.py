"""Every NATS subject and stream name. Pass "*" for a token to get a subscription pattern."""

# As a tenant sees them, in its own account.
TASKS = "tailrace.tasks"
RESULTS = "tailrace.results.{agent}"
PROGRESS = "tailrace.progress.{run}"
TEXT = "tailrace.text.{run}"
ALERTS = "tailrace.alerts"
APPROVALS = "tailrace.approvals"
TENANT_PREFIX = "tailrace"

# The rest live in the services' account.
CONTROL_BUCKET = "CONTROL"
SEAL_BUCKET = "SEAL"
KEYS_BUCKET = "KEYS"
PAYLOADS_BUCKET = "PAYLOADS"
TRANSIT_BUCKET = "TRANSIT"
INTAKE_CONSUMER = "gateway"


def intake_stream(tenant: str) -> str:
    return f"INTAKE_{tenant}"


def intake(tenant: str) -> str:
    """Where the server puts what the tenant publishes on TASKS."""
    return f"in.{tenant}.tasks"


def lookup(tenant: str, call: str) -> str:
    """Where the server puts the tenant's JetStream calls that the gateway answers."""
    return f"lookup.{tenant}.{call}"


def results_stream(tenant: str) -> str:
    return f"RESULTS_{tenant}"


def outbox(tenant: str, topic: str) -> str:
    """Stored in the tenant's results stream, which then repeats it once on `live`."""
    return f"outbox.{tenant}.{topic}"


def outbox_result(tenant: str, agent: str) -> str:
    return outbox(tenant, f"results.{agent}")


def outbox_alerts(tenant: str) -> str:
    return outbox(tenant, "alerts")


def outbox_approvals(tenant: str) -> str:
    return outbox(tenant, "approvals")


def live(tenant: str, topic: str) -> str:
    """Reaches the tenant's subscribers as `tailrace.<topic>`."""
    return f"out.{tenant}.{topic}"


def progress(tenant: str, run: str) -> str:
    return live(tenant, f"progress.{run}")


def text(tenant: str, run: str) -> str:
    return live(tenant, f"text.{run}")


def journal_stream(partition: int) -> str:
    return f"JOURNAL_{partition}"


def journal(partition: int | str, tenant: str, run: str, seal: str = "*") -> str:
    return f"journal.{partition}.{tenant}.{run}.{seal}"


def partition_of(run: str, partitions: int) -> int:
    return int(run[-4:], 16) % partitions


def chunk(bucket: str, name: str, number: int | str) -> str:
    """A part of a payload that is too large for one message."""
    return f"chunk.{bucket}.{name}.{number}"


def work_stream(pool: str) -> str:
    """One for each pool, since an acknowledgement can delete any message of its stream."""
    return f"WORK_{pool}"


def work(pool: str) -> str:
    return f"work.{pool}"


def halted(tenant: str, run: str) -> str:
    """A hint for whoever awaits the run: it has ended, or needs a person."""
    return f"halted.{tenant}.{run}"


def evict(pool: str) -> str:
    """A hint for the pool's runners: the gateway has written to a run that one of them holds."""
    return f"evict.{pool}"


def changed(key: str) -> str:
    """A hint that a key of the control bucket has a new value."""
    return f"changed.{key}"


def call(service: str, method: str) -> str:
    return f"call.{service}.{method}"


def from_pool(pool: str, subject: str) -> str:
    """What a pool sends to the services. Its account can send under no other pool's name."""
    return f"pool.{pool}.{subject}"


def pool_read(pool: str) -> str:
    return from_pool(pool, "read")


def pool_renewal(pool: str) -> str:
    return from_pool(pool, "renew")


def pool_text(pool: str, seal: str) -> str:
    return from_pool(pool, f"text.{seal}")


def pool_presence(pool: str) -> str:
    return from_pool(pool, "presence")


def pool_registration(pool: str) -> str:
    return from_pool(pool, "register")


def proxy_token(pool: str) -> str:
    return from_pool(pool, "proxy-token")


def proxy_knock(pool: str, runner: str) -> str:
    """A gateway has a request of the model proxy for this runner."""
    return f"proxy.{pool}.{runner}"


def proxy_answer(pool: str, gateway: str, call: str) -> str:
    return from_pool(pool, f"proxy.{gateway}.{call}")


def inbox(name: str) -> str:
    """Begins the subjects on which a service is answered. No other's user can listen to them."""
    return f"_INBOX.{name}"
