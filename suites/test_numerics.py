"""The reference engine is right in every precision, and its unwritten memory shows a stray read."""

from pkgutil import resolve_name

from specparity.harness import Request, Scenario, matrix

ATTENTION = "specparity.kernels.torch_backend:attention"
KEYS_SEEN = []


def watching(q, keys, values, layout, out):
    KEYS_SEEN.append(keys.clone())
    resolve_name(ATTENTION)(q, keys, values, layout, out)


@matrix(precision=["float32", "bfloat16"])
def test_narrow_types_without_a_gpu(serve, workloads, precision):
    scenario = workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:2], 0.3))
    serve(scenario, dtype=precision, target="hybrid", topk=2)
    serve(scenario, dtype=precision, backend="fused")


def test_memory_that_no_request_owns(serve):
    """The last pass is a short prompt's, after a longer request has come and gone."""
    scenario = Scenario.in_turn(Request("long", (5, 6, 7, 8, 9, 10), 4), Request("short", (11, 12), 1))
    settings = {"drafter": None, "prefix_cache": False, "attention": f"{__name__}:watching"}
    serve(scenario, **settings)
    assert KEYS_SEEN[-1].isfinite().flatten(1).any(1).sum() == 2, (
        "under `strict`, only a request's own slots hold numbers"
    )
    serve(scenario, strict=False, **settings)
    assert KEYS_SEEN[-1].isfinite().all() and KEYS_SEEN[-1].flatten(1).any(1).all(), "otherwise every slot does"
    KEYS_SEEN.clear()
