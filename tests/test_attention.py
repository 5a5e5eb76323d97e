"""Other people's attention kernels, from a package of their own."""

import json
import textwrap

import pytest

from specparity.harness import cli

KERNELS = """
import torch

def correct(q, keys, values, layout, out, hide_siblings=True, masked_loads=True):
    total, length = len(q), layout.slots.shape[1]
    rows, columns = torch.arange(total), torch.arange(length)
    owners = (rows[:, None] >= layout.qo_indptr[1:-1]).sum(1)
    places = columns.where(columns < layout.prefix_lens[:, None], -1)
    if layout.tail is not None:
        tail = layout.tail if hide_siblings else (layout.tail - 1).where(layout.tail > 1, layout.tail)
        places = torch.cat([places, tail], 1)
    seen = places >= 0
    if layout.window:
        seen = seen & (seen.flip(1).cumsum(1).flip(1) <= layout.window)
    slots = layout.slots[owners[:, None], places.clamp(min=0)]
    k, v = keys[slots], values[slots]
    if masked_loads:
        v = v.where(seen[..., None, None], 0)
    scores = torch.einsum("thgd,tkhd->thgk", q.unflatten(1, (k.shape[2], -1)), k) / q.shape[-1] ** 0.5
    weights = scores.where(seen[:, None, None], -torch.inf).softmax(-1)
    mixed = torch.einsum("thgk,tkhd->thgd", weights, v).flatten(1, 2)
    out.copy_(mixed.where((rows < layout.qo_indptr[-1])[:, None, None], out))

def wrong_ancestors(*args):
    correct(*args, hide_siblings=False)

def multiplies_by_zero(*args):
    correct(*args, masked_loads=False)

def reads_on_the_host(q, keys, values, layout, out):
    layout.qo_indptr.tolist()
    correct(q, keys, values, layout, out)

def boastful(*args):
    correct(*args)

boastful.bit_identical = True
"""
CASES = ("rows=tree", "test_graphs.py::test_replay_equals_eager[topk=4,batch_size=1]")


@pytest.fixture
def judge(tmp_path, monkeypatch, capsys):
    (tmp_path / "their_kernels").mkdir()
    (tmp_path / "their_kernels" / "__init__.py").write_text(textwrap.dedent(KERNELS))
    monkeypatch.syspath_prepend(tmp_path)

    def run(name, *selectors):
        status = cli.main(["run", "-n0", f"--attention=their_kernels:{name}", f"--report={tmp_path}", *selectors])
        cases = json.loads((tmp_path / "report.json").read_text())["cases"]
        return status, {case["suite"] for case in cases if case["verdict"] != "passed"}, capsys.readouterr().out

    return run


def test_a_correct_kernel_passes_and_is_told_whether_it_is_bit_identical(judge):
    status, red, out = judge("correct", "test_attention.py", CASES[1])
    assert (status, red) == (0, set())
    assert "attention: within rounding of the oracle" in out


def test_a_broken_kernel_fails_alone_and_inside_the_engine(judge):
    status, red, _ = judge("wrong_ancestors", *CASES)
    assert status == 1 and len(red) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("multiplies_by_zero", "nan"), ("reads_on_the_host", "HostRead"), ("boastful", "claims to be bit-identical")],
)
def test_each_kind_of_fault_is_named(judge, name, cause):
    status, _, out = judge(name, CASES[0])
    assert status == 1 and cause in out
