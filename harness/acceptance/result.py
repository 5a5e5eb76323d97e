"""The result, as acceptance.json and as text."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from specparity.engine.settings import TreeShape
from specparity.harness.acceptance.counting import Counted, Difference

SCHEMA = 1
DIFFERENCES_SHOWN = 10


@dataclass(frozen=True)
class Setup:
    model: str
    draft: str
    drafter: str
    dtype: str
    device: str
    prompts: str
    """Where they came from, and what became of the chat template."""
    chat_template_applied: int
    tokens: str
    noise: float


@dataclass(frozen=True)
class Result:
    setup: Setup
    shapes: tuple[TreeShape, ...]
    requests: tuple[Counted, ...]

    @property
    def differences(self) -> list[Difference]:
        return [difference for request in self.requests for difference in request.differences]

    @property
    def unexplained(self) -> list[Difference]:
        return [difference for difference in self.differences if not difference.near_tie(self.setup.noise)]

    @property
    def steps_reported(self) -> int:
        return sum(len(request.continuation.reported or ()) for request in self.requests)

    @property
    def regrets(self) -> list[float]:
        return [regret for request in self.requests for regret in request.regrets]

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            **asdict(self.setup),
            "output_tokens": sum(len(request.continuation.output) for request in self.requests),
            "tokens_not_greedy": len(self.regrets),
            "steps_reported": self.steps_reported,
            "differences": [asdict(one) | {"near_tie": one.near_tie(self.setup.noise)} for one in self.differences],
            "shapes": [self._summary(shape) for shape in self.shapes],
        }

    def _summary(self, shape: TreeShape) -> dict[str, Any]:
        counts = [count for request in self.requests for count in request.accepted[shape]]
        histogram = [counts.count(accepted) for accepted in range(shape.num_steps + 1)]
        return {
            **asdict(shape),
            "steps": len(counts),
            "accept_length": 1 + sum(counts) / len(counts) if counts else None,
            "histogram": histogram,
            "accepted_by_depth": [sum(histogram[depth:]) / len(counts) for depth in range(1, len(histogram)) if counts],
            "requests": [{"accepted_per_step": request.accepted[shape]} for request in self.requests],
        }

    def save(self, folder: Path) -> None:
        (folder / "acceptance.json").write_text(json.dumps(self.as_json()) + "\n")
        (folder / "tokens.jsonl").write_text("".join(request.continuation.as_line() for request in self.requests))

    def as_text(self) -> str:
        setup, data = self.setup, self.as_json()
        lines = [
            f"Target   {setup.model} ({setup.dtype} on {setup.device})",
            f"Drafter  {setup.draft} ({setup.drafter})",
            f"Prompts  {setup.prompts}",
            f"Tokens   {data['output_tokens']}, {setup.tokens}",
        ]
        if regrets := self.regrets:
            lines.append(f"         {len(regrets)} off the target's greedy choice, by up to {max(regrets):.3g}")
        lines += ["", "num_steps  topk  num_draft_tokens   steps  accept_length  accepted at depth 1, 2, ..."]
        lines += map(_row, data["shapes"])
        return "\n".join(lines + self._comparison())

    def _comparison(self) -> list[str]:
        if not self.steps_reported:
            return []
        unexplained = self.unexplained
        near_ties = len(self.differences) - len(unexplained)
        return [
            "",
            f"The engine {'does not reach' if unexplained else 'reaches'} the oracle's acceptance: of "
            f"{self.steps_reported} steps, {near_ties} differ at a near-tie and {len(unexplained)} otherwise.",
            *(
                f"  {self.requests[one.request].continuation.place}, step {one.step}: accepted {one.reported}, "
                f"expected {one.expected}" + ("" if one.margin is None else f", margin {one.margin:.3g}")
                for one in unexplained[:DIFFERENCES_SHOWN]
            ),
        ]


def _row(shape: dict[str, Any]) -> str:
    length = f"{shape['accept_length']:.3f}" if shape["steps"] else "-"
    depths = " ".join(f"{share:6.1%}" for share in shape["accepted_by_depth"])
    sizes = f"{shape['num_steps']:9}  {shape['topk']:4}  {shape['num_draft_tokens']:16}  {shape['steps']:6}"
    return f"{sizes}  {length:>13}  {depths}".rstrip()
