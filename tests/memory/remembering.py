"""What the tests of memories share."""

import uuid
from datetime import UTC, datetime

from tailrace_schemas.remembering import Fact, Recall
from tailrace_schemas.remembering_calls import Question, Remember, Write
from tailrace_schemas.retrieval_calls import Scope
from tests.memory.fake_embeddings import vector_of

ANN, BOB = Scope("acme", "ann"), Scope("acme", "bob")
TEAM = Scope("acme", project="team")


class WordEmbedder:
    name, batch_size = "words", 64

    async def embed(self, texts, payer):
        return [vector_of(text) for text in texts]

    async def embed_query(self, text, payer):
        return vector_of(text)

    async def aclose(self):
        pass


def day(year, month=1, number=1):
    return datetime(year, month, number, tzinfo=UTC)


def write(scope, id=None, at=None, **more):
    return Write(scope, id or uuid.uuid4().hex, at or datetime.now(UTC), **more)


async def remember(memory, scope, *given, **options):
    memories = [Fact(each) if isinstance(each, str) else each for each in given]
    return await memory.remember(Remember(write(scope, **options), memories))


async def recalled(memory, scope, query="", k=10, reader=None, **options):
    found = await memory.recall(Question(scope, Recall(query, k, **options), reader))
    return [each.text for each in found.memories]
