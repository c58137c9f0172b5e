"""Embedding and reranking with ONNX models on this machine, through fastembed."""

import asyncio
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from tailrace.config import DEFAULT_EMBEDDING_MODEL, MemoryConfig
from tailrace.errors import ConfigError
from tailrace.memory.retrieval_ports import Vector
from tailrace_memory.lazy import Lazy
from tailrace_schemas.retrieval_calls import Scope

if TYPE_CHECKING:
    from fastembed import TextEmbedding
    from fastembed.rerank.cross_encoder import TextCrossEncoder


class LocalEmbedder:
    """Each text is run alone, on one thread.

    On a CPU that is faster than a padded batch, and a text's vector does not depend on its
    neighbours. Documents are spread over threads that give way to everything else.
    """

    def __init__(self, config: MemoryConfig) -> None:
        self.name = config.embeddings.model
        threads = config.threads or min(4, os.cpu_count() or 1)
        self.batch_size = 32 * threads
        self._model = Lazy(partial(_embedding_model, self.name, config.embeddings.folder))
        self._background = ThreadPoolExecutor(threads, "embedding", _give_way)

    async def embed(self, texts: Sequence[str], payer: Scope) -> list[Vector]:
        model, loop = await self._model.get(), asyncio.get_running_loop()
        embed = partial(_only, model.passage_embed)
        return await asyncio.gather(
            *(loop.run_in_executor(self._background, embed, text) for text in texts)
        )

    async def embed_query(self, text: str, payer: Scope) -> Vector:
        model = await self._model.get()
        return await asyncio.to_thread(_only, model.query_embed, text)

    async def aclose(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)


class LocalReranker:
    def __init__(self, config: MemoryConfig) -> None:
        self._model = Lazy(partial(_cross_encoder, config.reranker, config.reranker_folder))
        self._turn = asyncio.Lock()  # Each takes long, and must leave threads for other searches.

    async def rerank(self, query: str, texts: Sequence[str]) -> list[float]:
        model = await self._model.get()
        async with self._turn:
            logits = await asyncio.to_thread(lambda: list(model.rerank(query, texts, batch_size=1)))
        return [(1 + math.tanh(logit / 2)) / 2 for logit in logits]


def _only(embed: Callable[[list[str]], Any], text: str) -> Vector:
    [vector] = embed([text])
    return list(vector.tolist())


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere it would lower the whole process.
        os.nice(10)


def _embedding_model(name: str, folder: str | None) -> "TextEmbedding":
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    listed = {model["model"] for model in TextEmbedding.list_supported_models()}
    if name == DEFAULT_EMBEDDING_MODEL and name not in listed:
        TextEmbedding.add_custom_model(
            name,
            PoolingType.MEAN,
            normalization=True,
            sources=ModelSource(hf=name),
            dim=384,
            model_file="onnx/model_quantized.onnx",
        )
    return _load(TextEmbedding, name, folder, "memory.embeddings.model", "memory.embeddings.folder")


def _cross_encoder(name: str, folder: str | None) -> "TextCrossEncoder":
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    return _load(TextCrossEncoder, name, folder, "memory.reranker", "memory.reranker_folder")


def _load[Model](
    kind: Callable[..., Model], name: str, folder: str | None, key: str, folder_key: str
) -> Model:
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        return kind(name, cache_dir=HF_HUB_CACHE, threads=1, specific_model_path=folder)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise ConfigError(
            f"{key}: cannot load {name}: {str(error)[:300].rstrip('.')}. Name a model that "
            f"fastembed supports; where it cannot be downloaded, set {folder_key} to a copy."
        ) from error
