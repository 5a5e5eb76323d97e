"""The result, as acceptance.json and as text."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import TreeShape
from specparity.harness.baseline.noise import Noise
from specparity.harness.commands.acceptance.counting import Counted
from specparity.harness.commands.acceptance.intervals import interval
from specparity.harness.core.files import write_whole
from specparity.harness.core.text import counted, one_line
from specparity.harness.core.tolerance import loss_limit
from specparity.harness.oracle.acceptance import Comparison, Difference

SCHEMA = 1
FILE_NAME, TOKENS_FILE_NAME = "acceptance.json", "tokens.jsonl"
DIFFERENCES_SHOWN = 10
FEWEST_STEPS = 50
"""With fewer steps, a good drafter may look unrelated by chance."""


@dataclass(frozen=True)
class Setup:
    model: str
    draft: str
    drafter: str
    dtype: str
    device: str
    prompts: str
    """Where the prompts came from, and whether the chat template was applied."""
    chat_template_applied: int
    tokens: str
    noise: float


@dataclass(frozen=True)
class AcceptanceResult:
    setup: Setup
    shapes: tuple[TreeShape, ...]
    requests: tuple[Counted, ...]

    @property
    def comparisons(self) -> dict[int, Comparison]:
        """The comparison for each request that came with an engine's own counts."""
        return {number: one.comparison for number, one in enumerate(self.requests) if one.comparison}

    @property
    def differences(self) -> list[tuple[int, Difference]]:
        return [(number, one) for number, compared in self.comparisons.items() for one in compared.differences]

    @property
    def steps_reported(self) -> int:
        return sum(one.steps for one in self.comparisons.values())

    @property
    def firm_steps(self) -> int:
        return sum(one.firm_steps for one in self.comparisons.values())

    @property
    def reached(self) -> bool | None:
        """Whether the engine reaches the oracle's acceptance. None without counts, if `foreign`, or if too noisy."""
        if self._beyond_chance or not all(one.near_tie for _, one in self.differences):
            return False
        if self.foreign:
            return None
        return True if (self.firm_steps if self.differences else self.steps_reported) else None

    @property
    def _beyond_chance(self) -> bool:
        """Whether the total is further from the oracle's than near-ties explain, which go both ways."""
        reported, least, most = self._totals().values()
        return not least - loss_limit(least) <= reported <= most + loss_limit(most)

    @property
    def foreign(self) -> bool:
        """Whether the outputs are not this target's greedy ones: some token is further off than rounding explains."""
        return max(self.regrets, default=0.0) > max(self.setup.noise, Noise().tolerance("bfloat16").regret)

    @property
    def regrets(self) -> list[float]:
        return [regret for request in self.requests for regret in request.regrets]

    @property
    def unrelated(self) -> bool:
        """Whether first drafts are right no more often than if the drafter always guessed the commonest tokens."""
        shape = self.shapes[0]
        counts = [count for request in self.requests for count in request.accepted[shape]]
        tokens = Counter(token for request in self.requests for token in request.continuation.output[1:])
        guessed = sum(count for _, count in tokens.most_common(shape.topk))
        return len(counts) >= FEWEST_STEPS and sum(map(bool, counts)) / len(counts) <= guessed / tokens.total() < 0.5

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            **asdict(self.setup),
            "output_tokens": sum(len(request.continuation.output) for request in self.requests),
            "tokens_not_greedy": len(self.regrets),
            "generated_by": Counter(request.continuation.origin for request in self.requests),
            "drafter_unrelated": self.unrelated,
            "reached": self.reached,
            "accepted": self._totals() if self.comparisons else None,
            "steps_reported": self.steps_reported,
            "firm_steps": self.firm_steps,
            "differences": [{"request": number, **asdict(one)} for number, one in self.differences],
            "shapes": [self._summary(shape) for shape in self.shapes],
        }

    def _totals(self) -> dict[str, int]:
        reports = (request.continuation.reported for request in self.requests)
        return {
            "reported": sum(one.accepted for one in reports if one),
            "least": sum(one.accepted[0] for one in self.comparisons.values()),
            "most": sum(one.accepted[-1] for one in self.comparisons.values()),
        }

    def _summary(self, shape: TreeShape) -> dict[str, Any]:
        counts = [count for request in self.requests for count in request.accepted[shape]]
        histogram = [counts.count(accepted) for accepted in range(shape.num_steps + 1)]
        each = [request.accepted[shape] for request in self.requests]
        steps, depths = list(map(len, each)), range(1, shape.num_steps + 1)
        return {
            **asdict(shape),
            "steps": len(counts),
            "accept_length": 1 + sum(counts) / len(counts) if counts else None,
            "histogram": histogram,
            "accepted_by_depth": [sum(histogram[depth:]) / len(counts) for depth in range(1, len(histogram)) if counts],
            "accept_length_interval": interval([sum(one) + len(one) for one in each], steps),
            "accepted_by_depth_intervals": [
                interval([sum(count >= depth for count in one) for one in each], steps) for depth in depths
            ],
            "requests": [{"accepted_per_step": request.accepted[shape]} for request in self.requests],
        }

    def save(self, folder: Path) -> None:
        """Writes the tokens and then the verdict, so that a verdict never stands beside another run's tokens."""
        write_whole(folder / TOKENS_FILE_NAME, "".join(one.continuation.as_line() for one in self.requests))
        write_whole(folder / FILE_NAME, json.dumps(self.as_json()) + "\n")

    def as_text(self) -> str:
        setup, data = self.setup, self.as_json()
        lines = [
            f"Target   {setup.model} ({setup.dtype} on {setup.device})",
            f"Drafter  {setup.draft} ({setup.drafter})",
            f"Prompts  {setup.prompts}",
            f"Tokens   {data['output_tokens']}, {setup.tokens}",
            *(f"Outputs  {count} from {origin}" for origin, count in data["generated_by"].items()),
        ]
        if regrets := self.regrets:
            lines.append(f"         {len(regrets)} off the target's greedy choice, by up to {max(regrets):.3g}")
        lines += ["", "num_steps  topk  num_draft_tokens   steps  accept_length  accepted at depth 1, 2, ..."]
        lines += [line for shape in data["shapes"] for line in (_row(shape), *_intervals(shape))]
        if self.unrelated:
            lines += ["", "This drafter is as good as unrelated: guessing the commonest tokens would do as well."]
        return "\n".join(map(one_line, lines + self._comparison()))

    def _comparison(self) -> list[str]:
        if not self.comparisons:
            return []
        unexplained = [(number, one) for number, one in self.differences if not one.near_tie]
        verdict = {True: "reaches", False: "does not reach", None: "cannot be held to"}[self.reached]
        theirs, least, most = self._totals().values()
        ours = str(least) if least == most else f"{least} to {most}"
        requests = counted(len(self.comparisons), "request")
        return [
            "",
            f"The engine {verdict} the oracle's acceptance.",
            f"Accepted drafts  {theirs} by its count, and {ours} by the oracle's, in {requests}",
            f"Steps            {self.steps_reported}, of which {self.firm_steps} have no near-tie within "
            f"{self.setup.noise:.3g}",
            f"Differences      {len(self.differences) - len(unexplained)} at near-ties, {len(unexplained)} otherwise",
            *(_line(self.requests[number].continuation.place, one) for number, one in unexplained[:DIFFERENCES_SHOWN]),
            *(["The total is further from the oracle's than near-ties explain."] if self._beyond_chance else []),
        ]


def prepare_folder(folder: Path, source: Path | None) -> None:
    """Makes the folder and removes an earlier verdict, so that a run which ends without a result leaves none."""
    written = [(folder / name).resolve() for name in (FILE_NAME, TOKENS_FILE_NAME)]
    insist(not (source and source.resolve() in written), f"--report {folder} would overwrite {source}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"--report {folder}: {error.strerror}") from error


def _line(place: str, one: Difference) -> str:
    step = "" if one.step is None else f", step {one.step}"
    margin = "" if one.margin is None else f", margin {one.margin:.3g}"
    return f"  {place}{step}: {one.figure}: {one.reported}, expected {one.expected}{margin}"


def _row(shape: dict[str, Any]) -> str:
    length = f"{shape['accept_length']:.3f}" if shape["steps"] else "-"
    depths = " ".join(f"{share:6.1%}" for share in shape["accepted_by_depth"])
    sizes = f"{shape['num_steps']:9}  {shape['topk']:4}  {shape['num_draft_tokens']:16}  {shape['steps']:6}"
    return f"{sizes}  {length:>13}  {depths}".rstrip()


def _intervals(shape: dict[str, Any]) -> list[str]:
    """Two more rows, with the lower and the upper end of each figure."""
    if (length := shape["accept_length_interval"]) is None:
        return []
    return [
        f"{label:>41}  {length[end]:13.3f}  "
        + " ".join(f"{one[end]:6.1%}" for one in shape["accepted_by_depth_intervals"])
        for end, label in enumerate(("95% interval, from", "to"))
    ]
