"""BERT's forward pass for token classification.

It is in NumPy so that a model's published weights run as they are, with no conversion and without
a deep-learning framework's gigabytes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]


class Bert:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> None:
        self._layers = config["num_hidden_layers"]
        self._heads = config["num_attention_heads"]
        self._epsilon = config["layer_norm_eps"]
        self._weights: dict[str, Floats] = {
            name.removeprefix("bert."): weight.astype(np.float32, copy=False)
            for name, weight in weights.items()
        }

    def probabilities(self, tokens: Sequence[int]) -> Floats:
        """For each token, the probability of each label."""
        x = (
            self._weights["embeddings.word_embeddings.weight"][list(tokens)]
            + self._weights["embeddings.position_embeddings.weight"][: len(tokens)]
            + self._weights["embeddings.token_type_embeddings.weight"][0]
        )
        x = self._normalised("embeddings", x)
        for number in range(self._layers):
            layer = f"encoder.layer.{number}"
            x = self._added(f"{layer}.attention.output", x, self._attention(layer, x))
            hidden = _gelu(self._linear(f"{layer}.intermediate.dense", x))
            x = self._added(f"{layer}.output", x, hidden)
        return _softmax(self._linear("classifier", x))

    def _attention(self, layer: str, x: Floats) -> Floats:
        query, key, value = (
            self._linear(f"{layer}.attention.self.{part}", x)
            .reshape(len(x), self._heads, -1)
            .swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) * query.shape[-1] ** -0.5
        mixed: Floats = _softmax(scores) @ value
        return mixed.swapaxes(0, 1).reshape(x.shape)

    def _added(self, block: str, residual: Floats, x: Floats) -> Floats:
        return self._normalised(block, residual + self._linear(f"{block}.dense", x))

    def _linear(self, name: str, x: Floats) -> Floats:
        product: Floats = x @ self._weights[f"{name}.weight"].T
        return product + self._weights[f"{name}.bias"]

    def _normalised(self, block: str, x: Floats) -> Floats:
        centred = x - x.mean(-1, keepdims=True)
        unit: Floats = centred / np.sqrt(centred.var(-1, keepdims=True) + self._epsilon)
        norm = f"{block}.LayerNorm"
        return unit * self._weights[f"{norm}.weight"] + self._weights[f"{norm}.bias"]


def _gelu(x: Floats) -> Floats:
    """The usual approximation, as NumPy has no erf."""
    result: Floats = 0.5 * x * (1 + np.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))
    return result


def _softmax(x: Floats) -> Floats:
    powers = np.exp(x - x.max(-1, keepdims=True))
    result: Floats = powers / powers.sum(-1, keepdims=True)
    return result
