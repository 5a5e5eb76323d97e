"""transformers' own MTP and DFlash, on the tiny families."""

import json
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from specparity.engine.errors import InputError
from specparity.engine.settings import TreeShape
from specparity.harness import Call, Connection, Request, Sampling
from specparity.harness.clients.transformers import TransformersClient
from specparity.harness.clients.transformers.worker import LoadedModel
from specparity.harness.commands.models import write_ready
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.oracle import Oracle, accepted_per_step
from specparity.harness.prompts.tiny import random_prompt

REQUEST = Request("r", random_prompt(1, 12), 32, ignore_eos=True)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for family in ("glm4_moe", "qwen3"):
        write_ready(root / family, family)
    return root


@pytest.fixture(scope="module", params=["mtp", "dflash"])
def head(request, families):
    """The client, the head's kind and its folder."""
    target, draft, args = families / "glm4_moe/target", families / "glm4_moe/target", {"use_mtp": True}
    if request.param == "dflash":
        target, draft = families / "qwen3/target", families / "qwen3/dflash"
        args = {"speculation_type": "dflash", "assistant_model": str(draft)}
    with closing(TransformersClient(Connection(model=str(target), args=args))) as client:
        client.describe()
        yield client, request.param, draft


def test_tokens_and_counts_are_the_oracles(head):
    client, kind, draft = head
    steps, output = {"mtp": 1, "dflash": 7}[kind], client.generate(Call(REQUEST))
    oracle, counts = Oracle(Path(client.connection.model), "float32"), output.acceptance
    assert client.stated() == {"drafter": kind, "num_steps": steps, "topk": 1}
    assert output.tokens == oracle.generate(REQUEST, None)
    shape = TreeShape.of(steps, 1)
    right = accepted_per_step(oracle.drafter(kind, draft), REQUEST.prompt, output.tokens, None, shape, 32)
    assert counts.per_step[:-1] == tuple(right[:-1]) and 0 < counts.accepted < counts.drafted
    assert counts.drafted in (steps * len(counts.per_step), steps * (len(counts.per_step) - 1))


def test_the_baseline_does_not_draft(head):
    baseline = head[0].without_speculation()
    assert (baseline.stated(), baseline.generate(Call(REQUEST)).acceptance.drafted) == ({}, 0)


def test_the_command_repeats_a_sample(head, capsys):
    """A sample also depends on the drafts, so the command must load the same head."""
    call = Call(REQUEST).asking(sampling=Sampling(2.0, seed=3))
    output = head[0].generate(call)
    exec(shlex.split(output.reproduce)[2], {})
    assert tuple(json.loads(capsys.readouterr().out)) == output.tokens
    assert output.tokens != head[0].without_speculation().generate(call).tokens


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"speculation_type": "dflash"}, "needs the head as assistant_model"),
        ({"use_mtp": True, "prompt_lookup_num_tokens": 3}, "use_mtp and prompt_lookup_num_tokens are different ways"),
        ({"use_mtp": True, "speculation_type": "dflash", "assistant_model": "head"}, "give one"),
    ],
)
def test_arguments_that_transformers_would_half_ignore_are_refused(args, cause):
    with pytest.raises(InputError, match=cause):
        TransformersClient(Connection(model="target", args=args))


def test_a_head_that_is_absent_or_incomplete_is_refused(families, tmp_path):
    dense, target = str(MODELS / "dense"), str(families / "qwen3/target")
    with pytest.raises(ValueError, match="states MTP layers"):
        LoadedModel().load(dense, None, [], "float32", "cpu", "mtp")
    with pytest.raises(ValueError, match="is no DFlash head"):
        LoadedModel().load(target, dense, [], "float32", "cpu", "dflash")
    folder = shutil.copytree(families / "qwen3/dflash", tmp_path / "head")
    tensors = load_file(folder / "model.safetensors")
    del tensors["fc.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"do not fit .*encoder\.fc\.weight"):
        LoadedModel().load(target, str(folder), [], "float32", "cpu", "dflash")
