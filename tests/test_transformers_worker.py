"""A request to transformers must not depend on those before it: its reproduction starts from fresh models."""

from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

from specparity.harness import Request, Unsupported
from specparity.harness.clients.transformers.client import TransformersClient
from specparity.harness.clients.transformers.keywords import keywords_of
from specparity.harness.clients.transformers.worker import LoadedModel
from specparity.harness.core.checkpoints import MODELS


def test_sampling_does_not_spoil_a_drafter_of_another_vocabulary(tmp_path):
    target = str(MODELS / "dense")
    tokenizer, drafter = AutoTokenizer.from_pretrained(target), AutoModelForCausalLM.from_pretrained(target)
    tokenizer.add_tokens(["<another>"])
    drafter.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(tmp_path)
    drafter.save_pretrained(tmp_path)
    worker = LoadedModel()
    worker.load(target, str(tmp_path), [], "float32", "cpu")

    def generate(**keywords):
        keywords |= {"assistant_model": str(tmp_path), "max_new_tokens": 8, "pad_token_id": 0}
        return worker.generate(list(range(40, 50)), keywords, None, 0, 0)

    first = generate(do_sample=False)
    assert len(generate(do_sample=True)["tokens"]) == 8
    assert generate(do_sample=False) == first


def test_a_failed_early_exit_leaves_the_model_whole():
    worker = LoadedModel()
    worker.load(str(MODELS / "dense"), None, [], "float32", "cpu")

    def generate(**keywords):
        return worker.generate(list(range(40, 50)), keywords | {"max_new_tokens": 8, "pad_token_id": 0}, None, 0, 0)

    first = generate()
    with worker.model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generate(assistant_early_exit=1)
    assert generate() == first


def test_a_multimodal_target_takes_an_assistant(monkeypatch):
    text = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 99}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    layers = {"num_hidden_layers": 1}
    config = Gemma3Config(text_config=text | layers, vision_config=vision | layers, mm_tokens_per_image=4)
    monkeypatch.setattr(LoadedModel, "_model", lambda worker, name: AutoModelForCausalLM.from_config(config))
    worker = LoadedModel()
    worker.load(str(MODELS / "dense"), "assistant", [], "float32", "cpu")
    assert (worker.describe()["two_tokenizers"], worker.describe()["context"]) == (False, 99)


def test_a_length_penalty_is_not_aimed_at_the_token_that_cannot_come():
    request = Request("r", (5,), 4, ignore_eos=True, options=(("exponential_decay_length_penalty", "[4, 2.0]"),))
    with pytest.raises(Unsupported, match="needs a token that stops"):
        keywords_of(request, (2,), 256)


def test_a_stop_string_that_begins_in_the_prompt_is_not_judged():
    client, prompt = SimpleNamespace(decode=lambda tokens: bytes(tokens).decode()), tuple(b"a,u b,")
    request = Request("r", prompt, 2, stop_strings=(",u",))
    assert TransformersClient._finish_reason(client, request, tuple(b"xy"), []) == "length"
    with pytest.raises(Unsupported, match="begins in the prompt"):
        TransformersClient._finish_reason(client, request, tuple(b"u"), [])
