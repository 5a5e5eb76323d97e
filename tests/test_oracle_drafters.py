"""What transformers does not have, against a naive second implementation: one row and one node at a time."""

import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specparity.engine.errors import InputError
from specparity.engine.requests import Request
from specparity.engine.settings import DRAFTER_TRAITS, DRAFTERS, PARALLEL_DRAFTERS, TreeShape
from specparity.engine.trace import DraftTree
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.oracle import Oracle, accepted_path, accepted_per_step, drafter_kind, drafting

TOKENS = tuple(random.Random(1).choices(range(3, 256), k=14))
ROOTS = (1, 7, 8, 13)
TREE, CHAIN = TreeShape(4, 2, 9), TreeShape(3, 1, 4)
MODEL_DRAFTERS = tuple(kind for kind in DRAFTERS if DRAFTER_TRAITS[kind].checkpoint)
TREE_DRAFTERS = tuple(kind for kind in DRAFTERS if DRAFTER_TRAITS[kind].trees)


def silu(x):
    return x / (1 + np.exp(-x))


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


def best(scores, count):
    return sorted(np.argsort(-scores, kind="stable")[:count].tolist())


class Naive:
    """A model as a function of one row. `past` holds each layer's earlier keys and values, or its recurrence."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.depth = self.config["num_hidden_layers"]
        self.w = {
            name.removeprefix("model.").removesuffix(".weight").replace("midlayer", "layers.0"): tensor.double().numpy()
            for name, tensor in load_file(folder / "model.safetensors").items()
        }

    def norm(self, name, x):
        return rms(x) * self.w[name]

    def heads(self, name, x, position):
        heads = (self.w[name] @ x).reshape(-1, 64)
        pairs = (heads[:, ::2], heads[:, 1::2]) if self.config.get("rope_interleave") else np.split(heads, 2, 1)
        turned = (pairs[0] + 1j * pairs[1]) * np.exp(1j * position * 1e4 ** (-np.arange(32) / 32))
        return np.hstack((turned.real, turned.imag))

    def slot(self, layer, x, position):
        name = f"layers.{layer}.self_attn"
        return self.heads(f"{name}.k_proj", x, position), (self.w[f"{name}.v_proj"] @ x).reshape(-1, 64)

    def attend(self, layer, x, position, slots, routing=None):
        name = f"layers.{layer}.self_attn"
        if f"{name}.indexer" in self.w:
            chosen = best(np.array([self.w[f"{name}.indexer"] @ x @ key[0, -8:] for key, _ in slots]), 8)
            routing += chosen + [-1] * (8 - len(chosen))
            slots = [slots[index] for index in chosen]
        keys, values = np.array(slots).transpose(1, 2, 0, 3)
        queries = enumerate(self.heads(f"{name}.q_proj", x, position))
        mixed = [np.exp(log_softmax(keys[head // 2] @ query / 8)) @ values[head // 2] for head, query in queries]
        return self.w[f"{name}.o_proj"] @ np.concatenate(mixed)

    def causal(self, layer, x, past, routing=None):
        slots = past[layer] = [*past.get(layer, []), self.slot(layer, x, len(past.get(layer, [])))]
        return self.attend(layer, x, len(slots) - 1, slots, routing)

    def recur(self, layer, x, past):
        name = f"layers.{layer}.linear_attn"
        qkv, a, b = np.split(self.w[f"{name}.in_proj"] @ x, [96, 98])
        window, states = past.get(layer, (np.zeros((96, 4)), np.zeros((2, 16, 16))))
        window = np.column_stack((window[:, 1:], qkv))
        q, k, v = silu((window * self.w[f"{name}.conv"]).sum(1)).reshape(3, 2, 16)
        q, k, states = rms(q) / 4, rms(k) / 4, states / (1 + np.exp(-a - 2))[:, None, None]
        for head in range(2):
            states[head] += np.outer(v[head] - states[head] @ k[head], k[head]) / (1 + np.exp(-b[head]))
        past[layer] = window, states
        return self.w[f"{name}.out_proj"] @ np.concatenate([states[head] @ q[head] for head in range(2)])

    def mlp(self, name, x):
        return self.w[f"{name}.down_proj"] @ (silu(self.w[f"{name}.gate_proj"] @ x) * (self.w[f"{name}.up_proj"] @ x))

    def finish(self, layer, x, routing=None):
        name, normed = f"layers.{layer}.mlp", self.norm(f"layers.{layer}.post_attention_layernorm", x)
        if f"{name}.gate" not in self.w:
            return x + self.mlp(name, normed)
        scores = self.w[f"{name}.gate"] @ normed
        routing += (chosen := best(scores, 2))
        outputs = [self.mlp(f"{name}.experts.{expert}", normed) for expert in chosen]
        return x + np.exp(log_softmax(scores[chosen])) @ outputs

    def states(self, x, past, routing=None):
        states = [x]
        for layer in range(self.depth):
            normed = self.norm(f"layers.{layer}.input_layernorm", x)
            linear = f"layers.{layer}.linear_attn.conv" in self.w
            x = x + (self.recur(layer, normed, past) if linear else self.causal(layer, normed, past, routing))
            states.append(x := self.finish(layer, x, routing))
        return [*states, self.norm("norm", x)]


@cache
def target():
    model, past = Naive(MODELS / "dense"), {}
    return model, [model.states(model.w["embed_tokens"][token], past) for token in TOKENS]


def feed(kind, net, token, feature, past):
    """The state that is fed back, and the logprob of each target token."""
    embedding, head, config = target()[0].w["embed_tokens"][token], target()[0].w["lm_head"], net.config
    if kind == "eagle":
        x = net.w["fc"] @ np.concatenate((embedding, feature)) + net.w["fc.bias"]
        out = net.finish(0, x + net.causal(0, x, past))
    elif kind == "mtp":
        joined = np.concatenate((net.norm("enorm", embedding), net.norm("hnorm", feature)))
        out = net.states(net.w["eh_proj"] @ joined, past)[-1]
    elif kind == "eagle3":
        normed = net.norm("layers.0.hidden_norm", feature)
        joined = np.concatenate((net.norm("layers.0.input_layernorm", embedding), normed))
        out = net.finish(0, (normed if config.get("norm_before_residual") else feature) + net.causal(0, joined, past))
        logprobs = np.full(256, -np.inf)
        logprobs[net.w["t2d"].nonzero()] = log_softmax(net.w["lm_head"] @ net.norm("norm", out))
        return net.norm("norm", out) if config.get("norm_output") else out, logprobs
    else:
        out, head = net.states(net.w["embed_tokens"][token], past)[-1], net.w["lm_head"]
    return out, log_softmax(head @ out)


def committed(kind, net, root):
    past = {}
    if kind in ("draft_model", "pard"):
        return past, [feed(kind, net, token, None, past) for token in TOKENS[: root + 1]][-1]
    for token, states in zip(TOKENS[1 : root + 1], target()[1], strict=False):
        feature = states[-1]
        if kind == "eagle3":
            parts = [states[layer] for layer in (1, 2, 3)]
            if net.config.get("fc_norm"):
                parts = [net.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
            joined = np.concatenate(parts)
            feature = net.w["fc"] @ (net.norm("input_norm", joined) if net.config.get("norm_before_fc") else joined)
        last = feed(kind, net, token, feature, past)
    return past, last


def naive_tree(kind, net, root, shape):
    past, (state, logprobs) = committed(kind, net, root)
    beam, scores, expanded = [((), 0.0, past, state, logprobs)], {}, set()
    for depth in range(1, shape.num_steps + 1):
        level = [
            ((*path, token), score + logprobs[token], past, state)
            for path, score, past, state, logprobs in beam
            for token in best(logprobs, shape.topk)
        ]
        scores |= {path: score for path, score, _, _ in level}
        beam = []
        for path, score, past, state in sorted(level, key=lambda node: -node[1])[: shape.topk]:
            own = dict(past)
            beam.append((path, score, own, *feed(kind, net, path[-1], state, own)))
            expanded |= {path} if depth < shape.num_steps else set()
    return dict(sorted(scores.items(), key=lambda item: -item[1])[: shape.num_draft_tokens - 1]), expanded


def dflash_context(net, root):
    joined = [np.concatenate([states[i + 1] for i in net.config["target_layer_ids"]]) for states in target()[1][:root]]
    context = [net.norm("hidden_norm", net.w["fc"] @ x) for x in joined]
    return {layer: [net.slot(layer, x, position) for position, x in enumerate(context)] for layer in range(net.depth)}


def naive_chain(kind, net, root, num_steps):
    if kind == "pard":
        past, (_, first) = committed(kind, net, root)
        rows = [first, *(feed(kind, net, 1, None, past)[1] for _ in range(num_steps - 1))]
    else:
        block = [target()[0].w["embed_tokens"][token] for token in (TOKENS[root], *[1] * num_steps)]
        for layer, past in dflash_context(net, root).items():
            normed = list(enumerate((net.norm(f"layers.{layer}.input_layernorm", x) for x in block), root))
            slots = past + [net.slot(layer, x, position) for position, x in normed]
            mixed = [net.attend(layer, x, position, slots) for position, x in normed]
            block = [net.finish(layer, x) for x in np.add(block, mixed)]
        rows = [log_softmax(target()[0].w["lm_head"] @ net.norm("norm", x)) for x in block[1:]]
    tokens, scores = np.argmax(rows, 1).tolist(), np.max(rows, 1).cumsum()
    return {tuple(tokens[: depth + 1]): score for depth, score in enumerate(scores)}, set()


def scored(tree):
    return dict(zip(tree.paths[1:], tree.scores[1:], strict=True))


def assert_naive(kind, folder, shape, roots=ROOTS):
    net, proposals = Naive(folder), Oracle(MODELS / "dense").drafter(kind, folder).trees(TOKENS, None, roots, shape)
    for root, proposal in zip(roots, proposals, strict=True):
        parallel = kind in PARALLEL_DRAFTERS
        scores, expanded = (
            naive_chain(kind, net, root, shape.num_steps) if parallel else naive_tree(kind, net, root, shape)
        )
        assert scored(proposal.tree) == pytest.approx(scores, abs=1e-10)
        assert set(proposal.tree.expanded) == expanded
        assert proposal.tree.tokens[0] == TOKENS[root]


def variant(kind, folder, config=None, tensors=None):
    """A copy of a bundled drafter, with functions applied to its config and its tensors."""
    folder.mkdir(exist_ok=True)
    values = json.loads((MODELS / kind / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config(values) if config else values))
    weights = load_file(MODELS / kind / "model.safetensors")
    save_file(tensors(weights) if tensors else weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODELS / "dense", adapters=MODELS)


@pytest.mark.parametrize("name", ["moe", "hybrid"])
def test_custom_targets_equal_the_naive_ones(name):
    model, past, routing = Naive(MODELS / name), {}, [[] for _ in TOKENS]
    final = [model.states(model.w["embed_tokens"][t], past, row)[-1] for t, row in zip(TOKENS, routing, strict=True)]
    reading = Oracle(MODELS / name).read(TOKENS)
    np.testing.assert_allclose(reading.logits, final @ model.w["lm_head"].T, atol=1e-10)
    assert reading.routing == (tuple(map(tuple, routing)) if name == "moe" else None)
    slots = [past[layer] for layer in (range(4) if name == "moe" else (0, 2))]
    np.testing.assert_allclose(reading.kv, np.swapaxes(slots, 1, 2), atol=1e-10)


@pytest.mark.parametrize("kind", MODEL_DRAFTERS)
def test_all_roots_at_once_equal_node_by_node(kind, monkeypatch):
    monkeypatch.setattr(drafting, "ROWS_A_PASS", 6)
    for shape in (TreeShape(1, 1, 2), CHAIN, *[TREE] * (kind in TREE_DRAFTERS)):
        assert_naive(kind, MODELS / kind, shape)


@pytest.mark.parametrize("kind", MODEL_DRAFTERS)
def test_draft_kv_equals_the_naive_one(oracle, kind):
    net, root, drafter = Naive(MODELS / kind), len(TOKENS) - 1, oracle.drafter(kind, MODELS / kind)
    past = dflash_context(net, root) if kind == "dflash" else committed(kind, net, root)[0]
    np.testing.assert_allclose(drafter.kv(TOKENS, None), np.swapaxes([*past.values()], 1, 2)[:, :, :root], atol=1e-10)
    assert drafter.kv(TOKENS[:1], None).shape == (net.depth, 2, 0, 2, 64)
    assert drafter.shifted == (kind in ("eagle", "eagle3", "mtp"))
    reads_target = kind not in ("draft_model", "pard")
    assert (drafter.kv(TOKENS, "lora_a") != drafter.kv(TOKENS, None)).any() == reads_target


@pytest.mark.parametrize(
    ("flag", "norms"),
    [
        ("norm_before_residual", {}),
        ("norm_output", {}),
        ("norm_before_fc", {"input_norm": 384}),
        ("fc_norm", {f"fc_norm.{index}": 128 for index in range(3)}),
    ],
)
def test_eagle3_flags_move_norms(tmp_path, flag, norms):
    torch.manual_seed(0)
    more = {f"{name}.weight": torch.rand(size) + 0.5 for name, size in norms.items()}
    folder = variant("eagle3", tmp_path, lambda config: config | {flag: True}, lambda tensors: tensors | more)
    assert_naive("eagle3", folder, TREE, roots=(7,))


def test_the_eagle_bias_is_used(tmp_path):
    folder = variant("eagle", tmp_path, tensors=lambda tensors: tensors | {"fc.bias": torch.linspace(-1, 1, 128)})
    assert_naive("eagle", folder, TREE, roots=(7,))


def renamed(*pairs):
    def rename(name):
        return next((name.replace(old, new, 1) for old, new in pairs if name.startswith(old)), name)

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def as_speculators(kind):
    own = ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")
    return lambda config: {
        "speculators_model_type": kind,
        "transformer_layer_config": {name: value for name, value in config.items() if name not in own},
        **{name: config[name] for name in own if name in config},
    }


def as_specforge(config):
    outputs = [layer - 1 for layer in config.pop("eagle_aux_hidden_state_layer_ids")]
    return config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": outputs, "use_aux_hidden_state": True}}


@pytest.mark.parametrize(
    ("kind", "config", "tensors", "pickled"),
    [
        ("eagle", None, None, True),
        ("eagle3", None, None, True),
        ("eagle3", as_specforge, None, False),
        ("eagle3", as_speculators("eagle3"), renamed(("midlayer.", "layers.0.")), False),
        ("eagle", as_speculators("eagle"), renamed(("layers.0.", "transformer."), ("fc.", "fusion_fc.")), False),
    ],
    ids=["authors", "authors_3", "specforge", "speculators_3", "speculators"],
)
def test_every_layout_of_a_head_drafts_the_same(tmp_path, oracle, kind, config, tensors, pickled):
    folder = variant(kind, tmp_path, config, tensors)
    if pickled:
        embedding = {"embed_tokens.weight": load_file(MODELS / "dense/model.safetensors")["model.embed_tokens.weight"]}
        torch.save(load_file(folder / "model.safetensors") | embedding, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    assert drafter_kind(folder) == kind
    bundled = Oracle(MODELS / "dense").drafter(kind, MODELS / kind).trees(TOKENS, None, ROOTS, TREE)
    assert oracle.drafter(kind, folder).trees(TOKENS, None, ROOTS, TREE) == bundled


def test_the_kind_is_told_from_the_checkpoint():
    assert tuple(drafter_kind(MODELS / kind) for kind in MODEL_DRAFTERS) == MODEL_DRAFTERS


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ((1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3), (7, 9, 2)),
        ((2, 3, 7, 2, 3, 8, 3, 9, 2, 3), (8, 3, 9)),
        ((5, 6, 5), (6, 5)),
        ((4, 4), (4,)),
        ((4, 5, 6), ()),
        ((4,), ()),
    ],
)
def test_ngram_takes_the_longest_and_then_the_latest_match(oracle, tokens, drafts):
    (proposal,) = oracle.drafter("ngram", None).trees((*tokens, 99), None, (len(tokens) - 1,), CHAIN)
    size = len(drafts) + 1
    assert proposal.tree == DraftTree((tokens[-1], *drafts), tuple(range(-1, size - 1)), (0.0,) * size)


@pytest.mark.parametrize("kind", MODEL_DRAFTERS)
def test_a_preferred_tree_comes_back_only_within_the_tolerance(tmp_path, oracle, kind):
    torch.manual_seed(0)

    def shaken(tensors):
        return {name: t * (1 + 0.05 * torch.randn(t.shape)) if t.dim() == 2 else t for name, t in tensors.items()}

    tokens = tuple(random.Random(2).choices(range(3, 256), k=40))
    question = (tokens, None, tuple(range(1, 40)), TREE if kind in TREE_DRAFTERS else CHAIN)
    drafter = oracle.drafter(kind, MODELS / kind)
    noisy = tuple(one.tree for one in oracle.drafter(kind, variant(kind, tmp_path, tensors=shaken)).trees(*question))
    own, far, near = (drafter.trees(*question, prefer=noisy, tolerance=tolerance) for tolerance in (0, 20, 0.01))
    moved = 0
    for theirs, plain, preferred, barely in zip(noisy, own, far, near, strict=True):
        assert (set(preferred.tree.paths), set(preferred.tree.expanded)) == (set(theirs.paths), set(theirs.expanded))
        shared = scored(plain.tree).keys() & scored(preferred.tree).keys()
        assert all(scored(preferred.tree)[path] == pytest.approx(scored(plain.tree)[path]) for path in shared)
        if plain.margin > 0.01:
            assert set(barely.tree.paths) == set(plain.tree.paths)
            moved += set(theirs.paths) != set(plain.tree.paths)
    assert moved


def test_the_margin_is_the_tolerance_that_changes_a_chain(oracle):
    drafter, shape = oracle.drafter("eagle", MODELS / "eagle"), TreeShape(1, 1, 2)
    (first,), (two,) = (drafter.trees(TOKENS, None, (7,), one) for one in (shape, TreeShape(1, 2, 3)))
    assert first.margin == pytest.approx(two.tree.scores[1] - two.tree.scores[2])
    second = DraftTree((TOKENS[7], two.tree.tokens[2]), (-1, 0), (0.0, 0.0))
    for factor, expected in ((0.99, first.tree), (1.01, second)):
        (preferred,) = drafter.trees(TOKENS, None, (7,), shape, prefer=(second,), tolerance=factor * first.margin)
        assert preferred.tree.tokens == expected.tokens


def test_the_accepted_path_is_the_longest_prefix():
    tree = DraftTree((0, 5, 6, 7, 8), (-1, 0, 0, 2, 1), (0.0,) * 5)
    assert [accepted_path(tree, tokens) for tokens in ((6, 7, 1), (5, 7), (7,), ())] == [(6, 7), (5,), (), ()]


@pytest.mark.parametrize(("limit", "expected"), [(1, ()), (2, (3,)), (5, (3,)), (6, (3, 3))])
def test_a_perfect_drafter_is_counted_as_engines_count(oracle, limit, expected):
    output = oracle.generate(Request("r", TOKENS, limit + 3, ignore_eos=True), None)
    itself = oracle.drafter("draft_model", MODELS / "dense")
    assert accepted_per_step(itself, TOKENS, output, None, CHAIN, limit) == expected


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle", {"vocab_size": 300}, "its vocab_size is 300, and the target's 256"),
        ("eagle", {"hidden_size": 64}, "its hidden_size is 64"),
        ("eagle", {"layernorms": True}, "layernorms=true is not supported"),
        ("eagle3", {"norm_before_fc": True}, "no tensor input_norm.weight"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, "eagle_aux_hidden_state_layer_ids"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, "names other layers"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=false"),
        ("eagle3", {"speculators_model_type": "peagle"}, '"peagle" is not supported'),
        ("dflash", {"target_layer_ids": None}, "target_layer_ids"),
        ("pard", {"pard_token": 256}, "pard_token=256"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, oracle, kind, changes, message):
    with pytest.raises(InputError, match=message):
        oracle.drafter(kind, variant(kind, tmp_path, lambda config: config | changes))


def test_other_mistakes_about_a_drafter_are_refused(tmp_path, oracle):
    for kind, other in zip(DRAFTERS[:-1], (*DRAFTERS[1:-3], "hybrid", "eagle", "eagle"), strict=True):
        with pytest.raises(InputError, match=other):
            oracle.drafter(kind, MODELS / other)
    with pytest.raises(InputError, match="chains only"):
        oracle.drafter("pard", MODELS / "pard").trees(TOKENS, None, ROOTS, TREE)
    absolute = variant("eagle3", tmp_path, tensors=lambda t: t | {"d2t": t["d2t"] + torch.arange(224)})
    with pytest.raises(InputError, match="d2t must hold offsets"):
        oracle.drafter("eagle3", absolute)


def test_a_pickle_with_more_than_weights_is_refused(tmp_path, oracle):
    shutil.copy(MODELS / "eagle/config.json", tmp_path)
    torch.save({"fc.weight": torch.nn.Linear(2, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than weights"):
        oracle.drafter("eagle", tmp_path)
