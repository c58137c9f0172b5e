"""A deployment of real processes between its two witnesses, and the audit of it."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg

from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_cli.services import READY
from tailrace_schemas.money import to_nanos, to_usd
from tests.chaos.product import Product
from tests.chaos.witnesses import Gates, Model, Receiver
from tests.support.cluster import nats_nodes
from tests.support.deployment import Deployment
from tests.support.servers import OPERATOR_TOKEN, TENANTS, TOKENS, merged, service_urls
from tests.support.waiting import eventually

TOGETHER = [("ledger", "guardrail", "gateway")]


class Stack:
    def __init__(self, deployment, nodes, model, receiver, gates, settings):
        self.deployment = deployment
        self.nodes = nodes
        self.model = model
        self.receiver = receiver
        self.gates = gates
        self.settings = settings
        self.services = {}
        self.products = {}

    @property
    def acme(self):
        return self.products["acme"]

    @property
    def servers(self):
        version = ".".join(map(str, self.nodes["n1"].version))
        return f"nats-server {version}" + ", three nodes" * (len(self.nodes) == 3)

    async def serve(self, *services, env=None):
        """As `Deployment.serve`, but the witnesses go on answering meanwhile."""
        process = self.deployment.spawn("serve", *services, env=env)
        await eventually(lambda: process.has_logged(READY), timeout=180, interval=0.05)
        return process

    async def runners(self, count):
        return await asyncio.gather(*(self.serve("runner") for _ in range(count)))

    async def all_answered(self, timeout=90):
        def none_is_left():
            assert not (left := self.unanswered()), f"{len(left)} unanswered: {sorted(left)[:20]}"
            return True

        await eventually(none_is_left, timeout=timeout, interval=0.1)

    def unanswered(self):
        return {task for product in self.products.values() for task in product.unanswered()}

    async def spent(self, tenant):
        usage = await self.products[tenant].client.request("GET", "/v1/usage", dict)
        return to_nanos(usage["spent_usd"])

    async def audit(self, title, **figures):
        """Check every promise against the witnesses, and print what they counted."""
        await self.all_answered()
        await eventually(self._no_holds, timeout=90, interval=0.25)
        for product in self.products.values():
            await eventually(product.has_read_all, timeout=90, interval=0.25)
        products = [product for product in self.products.values() if product.accepted]
        results = [result for product in products for result in product.results.values()]
        twice = [task for p in products for task, copies in p.copies.items() if len(copies) > 1]
        spent = {product.tenant: await self.spent(product.tenant) for product in products}
        verified = await eventually(lambda: self.operate("ledger", "verify"), timeout=60)
        tokens = [TOKENS[product.tenant] for product in products]
        await asyncio.to_thread(self.deployment.replay_runs, _gateway(self.settings), tokens)
        figures = {
            "accepted": sum(len(product.accepted) for product in products),
            "results": dict(Counter(map(ending, results))),
            "tasks with two results": len(twice),
            "writes applied": len(self.receiver.writes()),
            "duplicate writes": len(self.receiver.duplicates()),
            "calls at the receiver": dict(Counter(each.fate for each in self.receiver.log)),
            "model calls": self.model.asked.total(),
            "model calls made again": self.model.asked.total() - len(self.model.asked),
            **{
                f"{tenant}'s bill, ledger and ceiling": " <= ".join(
                    f"${to_usd(nanos)}" for nanos in self._money(tenant, spent[tenant])
                )
                for tenant in spent
            },
            "holds left": 0,
            "ledger verify": verified,
            **figures,
        }
        print(f"\n{title}", *(f"  {name}: {value}" for name, value in figures.items()), sep="\n")

        assert not twice
        assert all(product.copies.keys() == product.accepted for product in products)
        assert not self.receiver.duplicates()
        self._require_true_effects(results)
        assert not self.model.rejections
        for tenant in spent:
            bill, ledger, ceiling = self._money(tenant, spent[tenant])
            assert bill <= ledger <= ceiling
        assert verified["ok"]

    def _money(self, tenant, spent):
        ceiling = to_nanos(self.settings["tenants"][tenant]["budget"]["usd"])
        return self.model.bills[tenant].nanos, spent, ceiling

    def _require_true_effects(self, results):
        """A result claims no write that did not happen, and hides none that did."""
        effects = [effect for result in results for effect in result["effects"]]
        happened = {write.key for write in self.receiver.writes()}
        assert not {e["idempotency_key"] for e in effects if e["status"] == "done"} - happened
        assert not happened - {effect["idempotency_key"] for effect in effects}

    async def _no_holds(self):
        db = await asyncpg.connect(self.settings["postgres_url"])
        try:
            assert await db.fetch("SELECT id FROM ledger.holds LIMIT 10") == []
        finally:
            await db.close()
        return True

    async def operate(self, *command):
        """Run a command as the operator, and return its JSON."""
        address = {"TAILRACE_URL": _gateway(self.settings), "TAILRACE_TOKEN": OPERATOR_TOKEN}
        done = await asyncio.to_thread(self.deployment.cli, *command, "--json", env=address)
        return json.loads(done.stdout)


def ending(result):
    return result["error"]["code"] if result["error"] else result["status"]


@asynccontextmanager
async def open_stack(folder, postgres_url, *, nodes=1, tool_timeout=30, layout=TOGETHER, **changes):
    """Everything but runners. `layout` gives the services of each process; all start at once."""
    gates = Gates()
    async with AsyncExitStack() as exits:
        model = await exits.enter_async_context(Model(gates))
        receiver = await exits.enter_async_context(Receiver(gates))
        servers = exits.enter_context(nats_nodes(folder, nodes))
        settings = {
            "app": "tests.chaos.agents",
            "nats_url": ",".join(server.url for server in servers.values()),
            "postgres_url": postgres_url,
            "services": await service_urls(servers.values(), postgres_url),
            "operator_token": OPERATOR_TOKEN,
            "gateway": {"port": free_port()},
            "storage": {"replicas": nodes},
            "models": {"smart": model.config(max_output_tokens=256)},
            "tenants": {t: {"token": TOKENS[t], "budget": {"usd": "1000"}} for t in TENANTS},
        }
        settings = merged(settings, changes)
        deployment = Deployment(folder / "project").write(config=_toml(settings))
        deployment.env |= {
            "CHAOS_RECEIVER": receiver.address,
            "CHAOS_TOOL_TIMEOUT": str(tool_timeout),
        }
        exits.callback(_kill_all, deployment)
        stack = Stack(deployment, servers, model, receiver, gates, settings)
        started = await asyncio.gather(*(stack.serve(*services) for services in layout))
        stack.services = dict(zip(layout, started, strict=True))
        for tenant in TENANTS:
            urls = [server.tenant_url(tenant) for server in servers.values()]
            product = Product.connected(tenant, _gateway(settings), TOKENS[tenant], urls)
            stack.products[tenant] = await exits.enter_async_context(product)
        try:
            yield stack
        except BaseException:
            print(f"The processes' logs are in {folder}")
            raise


def _kill_all(deployment):
    for process in deployment.processes:
        process.kill()


def _gateway(settings):
    return f"http://{LOOPBACK}:{settings['gateway']['port']}"


def _toml(settings):
    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k} = {written(v)}" for k, v in value.items()) + "}"
        return json.dumps(value)

    return "".join(f"{key} = {written(value)}\n" for key, value in settings.items())
