"""What the client for mlx-lm does without the library. The rigs `mlx-*` run it with the library."""

import shlex
from contextlib import closing
from unittest.mock import MagicMock

import pytest

from specparity.engine.errors import InputError
from specparity.harness import Acceptance, Connection, Request, Sampling, Unsupported
from specparity.harness.clients.mlx import worker
from specparity.harness.clients.mlx.client import MlxClient, acceptance_of
from specparity.harness.clients.mlx.keywords import command, keywords_of, options_for


@pytest.mark.parametrize(
    ("flags", "limit", "expected"),
    [
        ("t", 1, Acceptance(0, 1, (0,))),
        ("ddtttdddt", 20, Acceptance(5, 12, (2, 0, 0, 3))),
        ("dddtdd", 6, Acceptance(5, 5, (3, 2))),
        ("td", 20, Acceptance(1, 6, (0, 1))),
    ],
)
def test_steps_are_read_from_which_tokens_were_drafts(flags, limit, expected):
    """`d` is an accepted draft, and `t` the target's own token."""
    assert acceptance_of([flag == "d" for flag in flags], 3, limit) == expected


def keywords(**fields):
    return keywords_of(Request("r", (5, 6, 7), 4, **fields), {"draft_model": "it's small"}, (2,), 256)


def test_stop_tokens_outlast_ignore_eos():
    assert [keywords(stop_tokens=(9,), ignore_eos=ignore)["stops"] for ignore in (False, True)] == [[2, 9], [9]]


def test_the_repetition_penalty_reads_the_whole_request():
    processors = keywords(sampling=Sampling(repetition_penalty=1.5))["processors"]
    assert processors == {"repetition_penalty": 1.5, "repetition_context_size": 7}


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty"])
def test_penalties_that_mean_something_else_there_are_options(name):
    with pytest.raises(Unsupported, match="count the prompt"):
        keywords(sampling=Sampling(**{name: 1.0}))
    assert name in MlxClient.option_names


def test_a_top_k_that_keeps_every_token_is_left_out():
    assert [keywords(sampling=Sampling(1.0, top_k=k))["sampler"]["top_k"] for k in (255, 256)] == [255, None]


def test_the_command_is_python_whatever_the_names():
    given = keywords(sampling=Sampling(2.0, top_k=5, seed=0), options=tuple(options_for((8, 9)).items()))
    source = shlex.split(command('a "model"', "float32", (5, 6, 7), given))[2]
    compile(source, "command", "exec")
    assert all(part in source for part in ("it's small", "{8: 20.0, 9: 20.0}", "seed(0)", "apply_top_k(x, 5)"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs --model"),
        ({"model": "m", "url": "http://127.0.0.1:1"}, "runs the model itself"),
        ({"model": "m", "adapters": ("lora",)}, "no LoRA"),
        ({"model": "m", "args": {"draft_model": 3}}, "a model's name or folder"),
    ],
)
def test_a_wrong_connection_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        MlxClient(Connection(**fields))


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    """A plain module of that name hides the package wherever it is installed."""
    (tmp_path / "mlx.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(MlxClient(Connection(model="m"))) as client, pytest.raises(InputError, match="pip install mlx-lm"):
        client.describe()


def test_a_model_that_cannot_take_drafts_back_is_refused_when_it_loads(monkeypatch):
    library = MagicMock()
    library.load.return_value = (MagicMock(),) * 3
    library.can_trim_prompt_cache.return_value = False
    monkeypatch.setattr(worker, "import_module", lambda name: library)
    worker.MlxModels().load("hybrid", None, "float32")
    with pytest.raises(ValueError, match="cannot be trimmed"):
        worker.MlxModels().load("hybrid", "draft", "float32")
