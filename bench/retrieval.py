"""Retrieval through the HTTP API of a real `tailrace dev`, with the default configuration.

python -m bench.retrieval quality [FOLDER]    nDCG@10 on a data set in BEIR's layout
python -m bench.retrieval latency             search time as the tenants and chunks grow
"""

import argparse
import asyncio
import gzip
import json
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import aiohttp

from bench.stack import ROOT, Stack, dev_stack
from tailrace import Client
from tailrace.memory import Document
from tailrace.memory.collection import Collection

SCIFACT = ROOT.parent / "shared/data/scifact"

_WORDS_PER_CHUNK = 100
_WORDS_PER_QUERY = 10


@contextmanager
def deployment(tenants: Sequence[str]) -> Iterator[Stack]:
    with dev_stack("http://127.0.0.1/never-called", "none", None, tenants) as stack:
        yield stack


def records(folder: Path, name: str) -> list[dict[str, Any]]:
    [path] = folder.glob(f"{name}.jsonl*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def judgements(folder: Path) -> dict[str, dict[str, int]]:
    grades: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for line in (folder / "qrels.tsv").read_text(encoding="utf-8").splitlines()[1:]:
        query, document, grade = line.split("\t")
        grades[query][document] = int(grade)
    return grades


def ndcg_at_10(ranked: Sequence[str], grades: dict[str, int]) -> float:
    def gain(in_order: Sequence[int]) -> float:
        return sum(grade / math.log2(rank + 2) for rank, grade in enumerate(in_order[:10]))

    found = [grades.get(document, 0) for document in dict.fromkeys(ranked)]
    return gain(found) / (gain(sorted(grades.values(), reverse=True)) or 1)


async def quality(stack: Stack, folder: Path) -> dict[str, float]:
    """The mean nDCG@10 of each mode. Ten hits are asked for, and a document counts once."""
    corpus, grades = records(folder, "corpus"), judgements(folder)
    queries = [query for query in records(folder, "queries") if query["_id"] in grades]
    documents = [{"id": d["_id"], "title": d.get("title"), "text": d["text"]} for d in corpus]
    headers = {"Authorization": f"Bearer {stack.tenants['acme']['token']}"}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:

        async def post(action: str, body: object) -> Any:
            url = f"{stack.gateway}/v1/collections/bench/{action}"
            async with session.post(url, json=body) as response:
                assert response.ok, await response.text()
                return await response.json()

        async def score(query: dict[str, Any], options: dict[str, str]) -> float:
            found = await post("search", {"query": query["text"], "k": 10, **options})
            return ndcg_at_10([hit["document_id"] for hit in found["hits"]], grades[query["_id"]])

        began = time.perf_counter()
        await post("documents", {"documents": documents})
        print(f"{len(corpus):,} documents in one request: {time.perf_counter() - began:.0f} s")
        modes = {"default": {}, "keyword": {"mode": "keyword"}, "vector": {"mode": "vector"}}
        return {
            name: statistics.mean([await score(query, options) for query in queries])
            for name, options in modes.items()
        }


class Prose:
    """Seeded text whose words follow Zipf's law, drawn from the project's own manual."""

    def __init__(self) -> None:
        manual = " ".join(p.read_text(encoding="utf-8") for p in sorted(ROOT.glob("docs/*.md")))
        self._words = list(dict.fromkeys(filter(str.isalpha, manual.lower().split())))
        self._weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))
        self._random = random.Random(0)

    def __call__(self, words: int) -> str:
        return " ".join(self._random.choices(self._words, cum_weights=self._weights, k=words))


async def latency(stack: Stack, sizes: Sequence[int], searches: int) -> None:
    """No query is repeated, so each is embedded."""
    prose = Prose()
    async with AsyncExitStack() as clients:
        collections = []
        for tenant in stack.tenants.values():
            client = await clients.enter_async_context(Client(stack.gateway, tenant["token"]))
            collections.append(client.collection("bench"))
        had, first = 0, None
        for size in sizes:
            each = size // len(collections)
            for collection in collections:
                await collection.add(
                    Document(str(number), prose(_WORDS_PER_CHUNK)) for number in range(had, each)
                )
            had = each
            turns = (collections[turn % len(collections)] for turn in range(searches))
            times = [await _timed(collection, prose(_WORDS_PER_QUERY)) for collection in turns]
            median = statistics.median(times)
            first = first or median
            print(
                f"{each * len(collections):>9,} chunks over {len(collections)} tenants: "
                f"median {median:.1f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.1f} ms, "
                f"{median / first:.2f} times the first",
                flush=True,
            )


async def _timed(collection: Collection, query: str) -> float:
    began = time.perf_counter()
    hits = await collection.search(query)
    assert hits
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.retrieval")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("quality").add_argument("folder", type=Path, nargs="?", default=SCIFACT)
    timing = commands.add_parser("latency")
    timing.add_argument("--chunks", type=int, nargs="+", default=[10_000, 100_000])
    timing.add_argument("--tenants", type=int, default=100)
    timing.add_argument("--searches", type=int, default=1000)
    options = parser.parse_args()
    if options.command == "quality":
        if not (options.folder / "qrels.tsv").exists():
            parser.error(f"{options.folder} must hold corpus.jsonl, queries.jsonl and qrels.tsv.")
        with deployment(["acme"]) as stack:
            for mode, figure in asyncio.run(quality(stack, options.folder)).items():
                print(f"nDCG@10, {mode}: {figure:.4f}")
    else:
        with deployment([f"tenant{number}" for number in range(options.tenants)]) as stack:
            asyncio.run(latency(stack, sorted(options.chunks), options.searches))


if __name__ == "__main__":
    main()
