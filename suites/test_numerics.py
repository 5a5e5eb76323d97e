"""The reference engine is right in every precision, and hands a kernel the memory and the layout that it promises."""

from pkgutil import resolve_name

from specparity.harness import Request, Scenario, matrix

ATTENTION = "specparity.kernels.torch_backend:attention"
KEYS_SEEN = []


def watching(q, keys, values, layout, out):
    KEYS_SEEN.append(keys.clone())
    resolve_name(ATTENTION)(q, keys, values, layout, out)


def exacting(q, keys, values, layout, out):
    tables = [layout.slots, layout.qo_indptr, layout.prefix_lens, *([] if layout.tail is None else [layout.tail])]
    assert all(str(table.dtype) == "torch.int64" and table.is_contiguous() for table in tables)
    assert len(layout.qo_indptr) == len(layout.slots) + 1 and len(layout.prefix_lens) == len(q)
    assert layout.qo_indptr.diff().max() <= layout.max_query_len
    assert layout.tail is None or layout.tail.min() >= -1, "a tail is filled with -1"
    resolve_name(ATTENTION)(q, keys, values, layout, out)


@matrix(precision=["float32", "bfloat16"])
def test_narrow_types_without_a_gpu(serve, workloads, precision):
    scenario = workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:2], 0.3))
    serve(scenario, dtype=precision, target="hybrid", topk=2)
    serve(scenario, dtype=precision, backend="fused")


def test_memory_that_no_request_owns(serve):
    """The last pass is a short prompt's, after a longer request has come and gone."""
    scenario = Scenario.in_turn(Request("long", (5, 6, 7, 8, 9, 10), 4), Request("short", (11, 12), 1))
    settings = {"drafter": None, "prefix_cache": False, "page_size": 3, "attention": f"{__name__}:watching"}
    serve(scenario, **settings)
    assert KEYS_SEEN[-1].isfinite().flatten(1).any(1).sum() == 2, (
        "under `strict`, only a request's own slots hold numbers"
    )
    serve(scenario, strict=False, **settings)
    assert KEYS_SEEN[-1].isfinite().all() and KEYS_SEEN[-1].flatten(1).any(1).all(), "otherwise every slot does"
    KEYS_SEEN.clear()


def test_layouts_keep_their_contract(serve, workloads):
    """Our own kernels are more lenient than a user's need be."""
    scenario = workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:2], 0.2))
    for settings in ({"topk": 4, "target": "moe"}, {"drafter": "dflash", "target": "window"}, {"drafter": "pard"}):
        serve(scenario, attention=f"{__name__}:exacting", **settings)
