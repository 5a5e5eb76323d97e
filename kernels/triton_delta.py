"""The gated delta rule over a tree. Every row goes through one loop body of one compiled variant."""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

_LINES = 16
"""The lines of a state matrix evolve independently, and a program takes this many."""


@triton.jit(
    do_not_specialize=["q", "k", "v", "decay", "beta", "parents", "initial", "out", "states", "rows", "heads", "dim"]
)
def _delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    parents: tl.tensor,
    initial: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    dim: tl.tensor,
    tile_lines: tl.constexpr,
    padded_dim: tl.constexpr,
) -> None:
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lines = (tl.program_id(2) * tile_lines + tl.arange(0, tile_lines))[:, None]
    columns = tl.arange(0, padded_dim)[None, :]
    cells, inside = lines * dim + columns, (lines < dim) & (columns < dim)
    root = tl.load(initial + (request * heads + head) * dim * dim + cells, inside, 0.0)
    state = root
    for row in range(rows):
        at = (request * rows + row) * heads + head
        parent = tl.load(parents + request * rows + row)
        query = tl.load(q + at * dim + columns, columns < dim, 0.0)
        key = tl.load(k + at * dim + columns, columns < dim, 0.0)
        value = tl.load(v + at * dim + lines, lines < dim, 0.0)
        keep, write = tl.load(decay + at), tl.load(beta + at)
        if parent < 0:
            state = root
        elif parent != row - 1:
            # Another thread may have stored the cells that this one loads.
            tl.debug_barrier()
            state = tl.load(states + (at + (parent - row) * heads) * dim * dim + cells, inside, 0.0)
        state *= keep
        state += write * (value - tl.sum(state * key, 1, keep_dims=True)) * key
        tl.store(states + at * dim * dim + cells, state, inside)
        tl.store(out + at * dim + lines, tl.sum(state * query, 1, keep_dims=True), lines < dim)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, parents: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    batch, rows, heads, dim = q.shape
    out, states = q.new_empty(q.shape), q.new_empty(*q.shape, dim)
    _delta_rule[batch, heads, triton.cdiv(dim, _LINES)](
        *(q, k, v, decay, beta, parents, initial, out, states, rows, heads, dim, _LINES, triton.next_power_of_2(dim)),
        enable_fp_fusion=False,
    )
    return out, states
