"""Reranking with the default model's weights, from their authors' own repository."""

import math
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tailrace.config import MemoryConfig
from tailrace.errors import ConfigError
from tailrace.memory import Document
from tailrace_memory.local_models import LocalReranker
from tests.memory.bert_to_onnx import convert

QUESTION = "How many people live in Berlin?"
ANSWER = (
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers."
)
MUSEUMS = "Berlin is well known for its museums."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    wanted = ["*.json", "model.safetensors"]
    source = snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=wanted)
    convert(Path(source), target := tmp_path_factory.mktemp("reranker"))
    return str(target)


@pytest.fixture
def settings_overrides(settings_overrides, folder):
    return {"memory": settings_overrides["memory"] | {"reranker_folder": folder}}


@pytest.mark.slow
async def test_the_scores_are_those_on_the_models_card(folder):
    reranker = LocalReranker(MemoryConfig(reranker_folder=folder))
    scores = await reranker.rerank(QUESTION, [ANSWER, MUSEUMS])
    logits = [math.log(score / (1 - score)) for score in scores]
    assert logits == pytest.approx([8.607138, -4.320078], abs=0.001)


@pytest.mark.slow
async def test_the_answer_overtakes_a_passage_that_only_shares_the_words(notes):
    echo = "Many people in Berlin love live music, and many people ask how to see it live."
    texts = {"answer": ANSWER, "museums": MUSEUMS, "echo": echo, "long": "Berlin, 1. " * 180}
    await notes.add([Document(name, text) for name, text in texts.items()])

    assert (await notes.search(QUESTION))[0].document_id == "echo"
    hits = await notes.search(QUESTION, k=2, rerank=True)
    assert hits[0].document_id == "answer" and 1 >= hits[0].score > 0.99 > hits[1].score
    # Far more than the model reads.
    assert len(await notes.search(f"{QUESTION} " * 250, rerank=True)) == len(texts)


async def test_a_folder_without_the_model_names_the_setting(tmp_path):
    reranker = LocalReranker(MemoryConfig(reranker_folder=str(tmp_path)))
    with pytest.raises(ConfigError, match=r"memory\.reranker_folder"):
        await reranker.rerank(QUESTION, [ANSWER])
