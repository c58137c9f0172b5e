"""The `[memory]` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator

from tailrace.budget import Dollars
from tailrace.config.base import Count, Seconds, Section

DEFAULT_EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"


class EmbeddingConfig(Section):
    api: Literal["local", "openai"] = "local"
    model: Annotated[str, Field(min_length=1)] = DEFAULT_EMBEDDING_MODEL
    """A model that fastembed supports, or the provider's id of one."""
    folder: str | None = None
    """A copy of the local model's files, to use instead of downloading them."""
    base_url: str | None = None
    api_key_env: str | None = None
    price: Dollars | None = None
    """Per million tokens."""
    timeout: Seconds = 20

    @model_validator(mode="after")
    def _fits_api(self) -> Self:
        if self.api == "local":
            if self.base_url or self.api_key_env or self.price:
                raise ValueError('base_url, api_key_env and price need api = "openai"')
        elif self.price is None or self.model == DEFAULT_EMBEDDING_MODEL or self.folder:
            raise ValueError(
                'api = "openai" takes no folder, and needs a model and its price in dollars per '
                'million tokens, such as price = "0.02" ("0" if it is free)'
            )
        return self


class MemoryConfig(Section):
    embeddings: EmbeddingConfig = Field(default_factory=EmbeddingConfig)
    vector_store: Literal["qdrant", "pgvector"] = "qdrant"
    qdrant_url: Annotated[str, Field(pattern=r"^https?://[^\s@]+$")] | None = None
    """Without it, each replica has a Qdrant of its own, in its process."""
    qdrant_api_key: SecretStr | None = None
    reranker: str = "Xenova/ms-marco-MiniLM-L-6-v2"
    reranker_folder: str | None = None
    threads: Count | None = None
    """For embedding documents locally. If absent, one for each core, up to four."""
    cached_chunks: Count = 500_000
    """A replica keeps indexes of this many chunks, of the collections that were used last."""
    redis_url: SecretStr | None = None
    """Keep working memory in this Redis, and not in Postgres."""
    half_life_days: Annotated[float, Field(ge=0.001, le=36_500)] = 90
    """A memory loses half of the advantage of being new in this time."""

    @model_validator(mode="after")
    def _has_one_store(self) -> Self:
        if self.vector_store == "pgvector" and self.qdrant_url:
            raise ValueError('qdrant_url cannot be used with vector_store = "pgvector"')
        return self
