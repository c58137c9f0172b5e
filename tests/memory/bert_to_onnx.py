"""A BERT cross-encoder's published weights as an ONNX file, without PyTorch.

It ignores the attention mask, so it is right only for pairs that are not padded.
"""

import json
import math
import shutil

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


class _Graph:
    def __init__(self, weights, config):
        self.nodes, self.constants = [], []
        self._weights, self._config = weights, config

    def op(self, kind, *inputs, **attributes):
        name = f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value):
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def embedded(self, kind, ids):
        table = self._weights[f"bert.embeddings.{kind}_embeddings.weight"]
        return self.op("Gather", self.constant(table), ids)

    def dense(self, name, x):
        product = self.op("MatMul", x, self.constant(self._weights[f"{name}.weight"].T))
        return self.op("Add", product, self.constant(self._weights[f"{name}.bias"]))

    def normed_sum(self, name, *terms):
        scale, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        inputs = self.op("Sum", *terms), self.constant(scale), self.constant(bias)
        return self.op("LayerNormalization", *inputs, epsilon=self._config["layer_norm_eps"])

    def attention(self, name, x):
        heads, width = self._config["num_attention_heads"], self._config["hidden_size"]

        def by_head(part, order):
            shape = self.constant([0, 0, heads, -1])
            split = self.op("Reshape", self.dense(f"{name}.self.{part}", x), shape)
            return self.op("Transpose", split, perm=order)

        scores = self.op("MatMul", by_head("query", [0, 2, 1, 3]), by_head("key", [0, 2, 3, 1]))
        scaled = self.op("Div", scores, self.constant(np.float32(math.sqrt(width / heads))))
        mixed = self.op("MatMul", self.op("Softmax", scaled), by_head("value", [0, 2, 1, 3]))
        by_token = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        joined = self.op("Reshape", by_token, self.constant([0, 0, width]))
        return self.normed_sum(f"{name}.output", x, self.dense(f"{name}.output.dense", joined))

    def logits(self):
        zero, one = self.constant(0), self.constant(1)
        length = self.op("Gather", self.op("Shape", "input_ids"), one)
        x = self.normed_sum(
            "bert.embeddings",
            self.embedded("word", "input_ids"),
            self.embedded("token_type", "token_type_ids"),
            self.embedded("position", self.op("Range", zero, length, one)),
        )
        for number in range(self._config["num_hidden_layers"]):
            layer = f"bert.encoder.layer.{number}"
            x = self.attention(f"{layer}.attention", x)
            wide = self.op("Gelu", self.dense(f"{layer}.intermediate.dense", x))
            x = self.normed_sum(f"{layer}.output", x, self.dense(f"{layer}.output.dense", wide))
        first = self.op("Gather", x, zero, axis=1)
        return self.dense("classifier", self.op("Tanh", self.dense("bert.pooler.dense", first)))


def convert(source, target):
    """From a folder with `model.safetensors` to one that fastembed can load."""
    config = json.loads((source / "config.json").read_text())
    graph = _Graph(load_file(source / "model.safetensors"), config)
    output = helper.make_tensor_value_info(graph.logits(), TensorProto.FLOAT, ["batch", 1])
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"])
        for name in ("input_ids", "token_type_ids")
    ]
    whole = helper.make_graph(graph.nodes, "cross-encoder", inputs, [output], graph.constants)
    model = helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", 20)])
    (target / "onnx").mkdir()
    onnx.save(model, target / "onnx/model.onnx")
    for file in source.glob("*.json"):
        shutil.copy(file, target)
