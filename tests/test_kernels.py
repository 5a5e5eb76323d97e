"""The Triton backend is right, and a row's bits depend on that row alone.

Without a GPU, `test_kernels_interpreted.py` runs the cases whose names say `twin` in Triton's interpreter.
"""

import os
import random
from dataclasses import dataclass, replace
from itertools import accumulate, product

import pytest
import torch

from specparity.kernels.interface import Layout
from specparity.kernels.torch_backend import TORCH

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a GPU", allow_module_level=True)

from specparity.kernels.triton_backend import TRITON  # noqa: E402

pytestmark = pytest.mark.gpu

# The interpreter has no bfloat16 arithmetic.
DTYPES = ["float32", "float16"] if INTERPRETED else ["float32", "float16", "bfloat16"]
HEADS = [(4, 2, 64), (15, 5, 64), (32, 8, 128)]
WINDOWS = [None, 12, 20, 300]
UNTOUCHED = 7.0


@pytest.fixture(params=DTYPES)
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    random.seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE, dtype=dtype)


def longs(values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int64)


def shifted(x):
    """The same numbers at an odd address, with an odd stride."""
    view = x.new_empty(*x.shape[:-1], x.shape[-1] + 1)[..., 1:]
    return view.copy_(x)


def assert_near(got, exact):
    """Within a few roundings of the float64 result. TF32 would miss this a hundredfold."""
    tolerance = (16 if got.dtype == torch.float32 else 1) * torch.finfo(got.dtype).eps
    assert got.shape == exact.shape
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=2 * tolerance)


def assert_same_bits(got, expected):
    different = (got.contiguous().view(torch.uint8) != expected.contiguous().view(torch.uint8)).flatten(1).any(1)
    assert not different.any(), f"{int(different.sum())} of {len(got)} rows differ"


@dataclass(frozen=True)
class Request:
    slots: list
    rows: list
    """(prefix length, tail) of each row."""

    def lists(self, window):
        whole = [self.slots[:prefix] + [self.slots[i] for i in tail] for prefix, tail in self.rows]
        return [keys[-window:] if window else keys for keys in whole]


def tree(slots, prefix, nodes, reach=3):
    """Each node hangs under one of the `reach` nodes before it."""
    tails = [[prefix]]
    for node in range(1, nodes):
        tails.append([*random.choice(tails[-reach:]), prefix + node])
    return Request(slots, [(prefix, tail) for tail in tails])


def causal(slots, start, stop):
    return Request(slots, [(position + 1, []) for position in range(start, stop)])


def make_layout(requests, window=None, spare=0):
    rows = [row for request in requests for row in request.rows]
    length = max(len(request.slots) for request in requests) + 100 * spare
    width = max(len(tail) for _, tail in rows) + spare
    return Layout(
        longs([request.slots + [0] * (length - len(request.slots)) for request in requests]),
        longs([0, *accumulate(len(request.rows) for request in requests)]),
        max(len(request.rows) for request in requests) + spare,
        longs([prefix for prefix, _ in rows]),
        longs([tail + [-1] * (width - len(tail)) for _, tail in rows]) if width else None,
        window,
    )


def scattered(*lengths):
    """Disjoint lists of slots. Slot 0 is left for padding."""
    order = random.sample(range(1, sum(lengths) + 1), sum(lengths))
    return [order[stop - length : stop] for length, stop in zip(lengths, accumulate(lengths), strict=True)]


def make_inputs(requests, heads, dtype, window=None):
    """A strided q, and caches that hold NaN wherever no row looks."""
    query_heads, kv_heads, dim = heads
    lists = [keys for request in requests for keys in request.lists(window)]
    size = max(max(request.slots) for request in requests) + 1
    caches = torch.full((2, size, kv_heads, dim), torch.nan, device=DEVICE, dtype=dtype)
    seen = longs(sorted(set().union(*lists)))
    caches[:, seen] = randn(2, len(seen), kv_heads, dim, dtype=dtype)
    return randn(len(lists), query_heads + 2, dim, dtype=dtype)[:, :query_heads], *caches


def attend(q, keys, values, layout, backend=TRITON, out_dtype=None):
    out = torch.full(q.shape, UNTOUCHED, device=DEVICE, dtype=out_dtype or q.dtype)
    backend.attention(q, keys, values, layout, out)
    return out


def unrounded(q, keys, values, layout):
    """Rounding to 16 bits would hide most differences."""
    return attend(q, keys, values, layout, out_dtype=torch.float32)


def mixed_requests():
    a, b, c, d = scattered(290, 40, 60, 90)
    sparse = Request(c, [(0, random.sample(range(60), 8)) for _ in range(2)])
    return [
        tree(a, 270, 7),
        causal(b, 10, 35),
        sparse,
        Request(d, [(3, []), (50, [60, 55]), (70, []), (40, [*range(89, 65, -1)])]),
    ]


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("heads", [(3, 1, 24)] if INTERPRETED else [*HEADS, (3, 1, 24)], ids=str)
def test_attention_matches_twin(heads, window, dtype):
    requests = mixed_requests()
    inputs, layout = make_inputs(requests, heads, dtype, window), make_layout(requests, window)
    assert_near(attend(*inputs, layout), attend(*(x.double() for x in inputs), layout, TORCH))


def test_decode_matches_twin(dtype):
    requests = [causal(slots, len(slots) - 1, len(slots)) for slots in scattered(1, 280)]
    inputs, layout = make_inputs(requests, (2, 1, 64), dtype), make_layout(requests)
    assert_near(attend(*inputs, layout), attend(*(x.double() for x in inputs), layout, TORCH))


def test_attention_leaves_the_rows_that_its_twin_leaves(dtype):
    a, b = scattered(20, 300)
    requests = [causal(a, 14, 20), Request(b, []), tree(b, 14, 5)]
    inputs = make_inputs(requests, (2, 1, 64), dtype)
    layout = replace(make_layout(requests), qo_indptr=longs([0, 6, 6, 8]), max_query_len=4)
    got = attend(*inputs, layout)
    assert (got[[4, 5, 8, 9, 10]] == UNTOUCHED).all()
    assert_near(got, attend(*(x.double() for x in inputs), layout, TORCH))


def test_a_tail_ends_at_its_first_gap(dtype):
    requests = [Request(scattered(20)[0], [(5, [9]), (5, [9, 12, 7])])]
    inputs, layout = make_inputs(requests, HEADS[0], dtype), make_layout(requests)
    assert_same_bits(attend(*inputs, replace(layout, tail=longs([[9, -1, 3], [9, 12, 7]]))), attend(*inputs, layout))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_a_tree_node_has_the_same_bits_by_every_route(heads, window, dtype):
    prefixes = [0, 1, 3, 13, 15, 16, 17, 45, 61, 64, 77, 240, 255, 256, 269, 272, 525, 700, 1021, 2300]
    shapes = [(prefix, *shape) for prefix in prefixes for shape in [(3, 2), (16, 4), (33, 1)]]
    pages = scattered(*(prefix + nodes for prefix, nodes, _ in shapes))
    trees = [tree(slots, *shape) for slots, shape in zip(pages, shapes, strict=True)]
    q, *caches = make_inputs(trees, heads, dtype, window)
    lists = [keys for request in trees for keys in request.lists(None)]

    def route(requests, batch, window=window, spare=0):
        batches = [requests[i : i + batch] for i in range(0, len(requests), batch)]
        queries = q.split([sum(len(request.rows) for request in batch) for batch in batches])
        layouts = [make_layout(batch, window, spare) for batch in batches]
        return torch.cat([unrounded(x, *caches, layout) for x, layout in zip(queries, layouts, strict=True)])

    decodes = [Request(keys, [(len(keys), [])]) for keys in lists]
    expected = route(decodes, len(decodes))
    assert expected.isfinite().all()
    assert_same_bits(route(decodes, 7), expected)
    assert_same_bits(route(trees, len(trees)), expected)
    assert_same_bits(route(trees, 1), expected)
    assert_same_bits(route(trees, 4, spare=5), expected)
    assert_same_bits(route([Request(keys, [(0, list(range(len(keys))))]) for keys in lists], 100), expected)


@pytest.mark.parametrize(
    ("heads", "window"), [*product(HEADS, WINDOWS), *product([(2, 2, 32), (8, 1, 80), (32, 1, 64)], [None])], ids=str
)
def test_a_prefill_row_has_the_same_bits_in_any_chunk(heads, window, dtype):
    (slots,) = scattered(600)
    q, *caches = make_inputs([causal(slots, 0, 600)], heads, dtype)
    expected = unrounded(q, *caches, make_layout([causal(slots, i, i + 1) for i in range(600)], window))
    exact = attend(*(x.double() for x in (q, *caches)), make_layout([causal(slots, 0, 600)], window), TORCH)
    assert_near(expected.to(dtype), exact)
    for chunk in (600, 100, 24, 5):
        layouts = [make_layout([causal(slots, i, i + chunk)], window) for i in range(0, 600, chunk)]
        parts = [unrounded(x, *caches, layout) for x, layout in zip(q.split(chunk), layouts, strict=True)]
        assert_same_bits(torch.cat(parts), expected)


def test_a_graph_follows_its_buffers_and_padding_disturbs_nobody(dtype):
    a, b = scattered(600, 600)
    requests = [tree(a, 509, 8), tree(b, 61, 8)]
    inputs, layout = make_inputs(requests, HEADS[0], dtype), make_layout(requests)
    expected = attend(*inputs, layout)
    static = replace(layout, slots=torch.zeros_like(layout.slots), prefix_lens=torch.zeros_like(layout.prefix_lens))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*inputs, static)
    static.slots[0], static.prefix_lens[:8] = layout.slots[0], layout.prefix_lens[:8]
    graph.replay()
    assert out[8:].isnan().all()
    assert_same_bits(out[:8], expected[:8])


@pytest.mark.parametrize(("n", "k"), [(4, 128), (40, 4), (70, 100)] + [(4096, 1024)] * (not INTERPRETED))
def test_linear_matches_twin(n, k, dtype):
    x, weight = randn(37, k, dtype=dtype), randn(n, k, dtype=dtype) * k**-0.5
    assert_near(TRITON.linear(shifted(x), weight), TORCH.linear(x.double(), weight.double()))


@pytest.mark.parametrize(
    ("n", "k"), [(4, 128), (224, 4), (1000, 100), (960, 576), (2000, 592), (3000, 592), (4096, 4096), (28672, 1040)]
)
def test_a_product_has_the_same_bits_in_any_batch(n, k, dtype):
    x, weight = randn(2100, k, dtype=dtype), randn(n, k, dtype=dtype)
    expected = TRITON.linear(x, weight)
    for rows in (1, 2, 16, 17, 33, 64, 100, 128, 160, 200, 256, 300, 384, 512, 700, 1000):
        assert_same_bits(TRITON.linear(x[-rows:], weight), expected[-rows:])
    assert_same_bits(TRITON.linear(shifted(x[:16]), weight), expected[:16])


@pytest.mark.parametrize("rank", [4, 16, 40])
def test_a_product_has_the_same_bits_when_moved_among_zeros(rank, dtype):
    x, weight = randn(300, rank, dtype=dtype), randn(256, rank, dtype=dtype)
    for offset in (0, 16, 48, 112, 272):
        wide_x, wide_weight = x.new_zeros(300, 320), randn(256, 320, dtype=dtype)
        wide_x[:, offset : offset + rank], wide_weight[:, offset : offset + rank] = x, weight
        assert_same_bits(TRITON.linear(wide_x, wide_weight), TRITON.linear(x, weight))


def row_arguments(name, rows, size, dtype):
    """The arguments that have a line for each row, and the others."""
    if name == "rotary":
        return [randn(rows, 3, size, dtype=dtype), randn(rows, size), randn(rows, size)], []
    x = randn(rows, size, dtype=dtype)
    if name == "log_softmax":
        x[0, : size // 2] = -torch.inf
    return [x], [randn(size, dtype=dtype), 1e-5] if name == "rms_norm" else []


ROW_KERNELS = [
    *[("rms_norm", size) for size in (16, 576, 4096)],
    *[("rotary", size) for size in (16, 64)],
    *[("swiglu", size) for size in (200, 3072)],
    *[("log_softmax", size) for size in (224, 49152)],
]


@pytest.mark.parametrize(("name", "size"), ROW_KERNELS)
def test_row_kernel_matches_twin(name, size, dtype):
    lines, others = row_arguments(name, 3, size, dtype)
    exact = [x.double() if torch.is_tensor(x) else x for x in lines + others]
    assert_near(getattr(TRITON, name)(*map(shifted, lines), *others), getattr(TORCH, name)(*exact))


@pytest.mark.parametrize(("name", "size"), ROW_KERNELS)
def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(name, size, dtype):
    kernel, (lines, others) = getattr(TRITON, name), row_arguments(name, 400, size, dtype)
    expected = kernel(*lines, *others)
    assert_same_bits(kernel(*map(shifted, lines), *others), expected)
    for rows in (1, 3, 16):
        assert_same_bits(kernel(*(x[-rows:] for x in lines), *others), expected[-rows:])


@pytest.mark.parametrize("heads", [(3, 24), (8, 192)], ids=str)
def test_stored_kv_matches_twin(heads, dtype):
    caches, slots = randn(2, 9, *heads, dtype=dtype), longs([7, 0, 3])
    keys, values = (randn(3, heads[0] + more, heads[1], dtype=dtype)[:, more:] for more in (1, 2))
    expected = caches.clone()
    TORCH.store_kv(*expected, slots, keys, values)
    TRITON.store_kv(*caches, slots, keys, values)
    assert_same_bits(caches, expected)


def delta_arguments(batch, rows, dim):
    q, k, v = torch.nn.functional.normalize(randn(3, batch, rows, 2, dim), dim=-1)
    decay, beta = randn(2, batch, rows, 2).sigmoid()
    parents = longs([[random.randrange(max(-1, row - 3), row) for row in range(rows)] for _ in range(batch)])
    return [q, k, v, decay, beta], parents, randn(batch, 2, dim, dim)


@pytest.mark.parametrize("dim", [16, 24])
def test_delta_rule_matches_twin(dim):
    lines, parents, initial = delta_arguments(2, 7, dim)
    exact = TORCH.delta_rule(*(x.double() for x in lines), parents, initial.double())
    for got, expected in zip(TRITON.delta_rule(*lines, parents, initial), exact, strict=True):
        assert_near(got, expected)


def test_a_delta_row_has_the_same_bits_as_a_step_from_its_parent():
    lines, parents, initial = delta_arguments(3, 256, 16)
    out, states = TRITON.delta_rule(*lines, parents, initial)
    before = torch.cat([initial[:, None], states], 1)[longs([[0], [1], [2]]), parents + 1].flatten(0, 1)
    alone = TRITON.delta_rule(*(x.flatten(0, 1)[:, None] for x in lines), longs([[-1]] * 768), before)
    assert_same_bits(alone[0][:, 0], out.flatten(0, 1))
    assert_same_bits(alone[1][:, 0], states.flatten(0, 1))


def test_logits_past_two_to_the_31_elements():
    x, weight = randn(16800, 64, dtype=torch.bfloat16), randn(128256, 64, dtype=torch.bfloat16)
    logits, last = TRITON.linear(x, weight), TRITON.linear(x[-8:], weight)
    assert logits[:-8].numel() > 2**31
    assert_same_bits(logits[-8:], last)
    assert_same_bits(TRITON.log_softmax(logits)[-8:], TRITON.log_softmax(last))


def test_a_pool_past_two_to_the_31_elements():
    requests = mixed_requests()
    (q, *caches), layout = make_inputs(requests, HEADS[-1], torch.bfloat16), make_layout(requests)
    offset = 2**31 // caches[0][0].numel()
    pools = [cache.new_full((offset + len(cache), *cache.shape[1:]), torch.nan) for cache in caches]
    for pool, cache in zip(pools, caches, strict=True):
        pool[offset:] = cache
    assert_same_bits(attend(q, *pools, replace(layout, slots=layout.slots + offset)), attend(q, *caches, layout))
