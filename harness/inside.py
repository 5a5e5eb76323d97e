"""The reference engine as the subject of a run, on the bundled models or on a user's checkpoints."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.engine.settings import OWN_DRAFTER, Settings
from specparity.harness.adapters.reference_attention import claims_bit_identity
from specparity.harness.adapters.reference_outside import OutsideView
from specparity.harness.adapters.reference_ranks import RanksAdapter
from specparity.harness.checkpoints import MODELS, locate_named
from specparity.harness.faults.planting import planted
from specparity.harness.options import Options
from specparity.harness.oracle import DraftOracle, Oracle
from specparity.harness.oracle.heads import drafter_kind
from specparity.harness.prompts import FolderTokenizer, text_prompts
from specparity.harness.prompts.groups import TextPrompts
from specparity.harness.subject import Prompts
from specparity.harness.tiny_prompts import tiny_prompts
from specparity.harness.tolerance import Tolerance

_ERRORS = {"float64": (1e-9, 1e-9), "float32": (3e-4, 1e-4), "float16": (0.45, 0.1), "bfloat16": (3.0, 0.8)}
"""The errors allowed in a logit and in a cached value of the bundled models. docs/suites.md gives the measurements."""
_REAL_ERRORS = {"float64": (1e-8, 1e-8), "float32": (5e-3, 5e-3), "float16": (0.5, 0.5), "bfloat16": (4.0, 4.0)}
_DRAFT_ERRORS = {"float64": 1e-9, "float32": 2e-4, "float16": 0.125, "bfloat16": 1.0}
"""The same for the scores of three draft steps by the noisiest drafter, which is a whole model."""
_QUIETER = {"eagle": 0.7, "eagle3": 0.7, "mtp": 0.7, "pard": 0.35, "dflash": 0.35}
_REAL_NEW_TOKENS, _REAL_PROMPTS = 16, 2


def _base_settings(options: Options, drafter: str) -> Settings:
    on_gpu = options.device == "cuda"
    dtype = options.dtype or ("bfloat16" if on_gpu else "float32" if options.model else "float64")
    backend = options.backend or ("triton" if on_gpu and dtype != "float64" else "torch")
    # Capturing is most of what a short run costs. The graph suites choose their own sizes.
    return Settings(
        drafter=drafter,
        graph_sizes=(3, 8),
        device=options.device,
        dtype=dtype,
        backend=backend,
        attention=options.attention,
    )


class ReferenceSubject:
    def __init__(self, options: Options) -> None:
        insist(options.model or not options.draft, "--draft needs --model")
        insist(options.model or not options.prompts, "--prompts needs --model: the bundled models have their own")
        self.options, self.bundled = options, options.model is None
        model, draft = (locate_named(name) if name else None for name in (options.model, options.draft))
        drafter = drafter_kind(draft) if draft else "ngram" if model else "eagle"
        self.settings = _base_settings(options, drafter)
        kind = RanksAdapter if options.observe == "trace" else OutsideView
        self.adapter = kind(model, draft, options.faults, options.timeout)
        self._oracle: Callable[..., Oracle] = cache(Oracle)
        self._faults = ExitStack()
        self._faults.enter_context(planted(options.faults))

    @cached_property
    def prompts(self) -> Prompts:
        if self.bundled:
            return tiny_prompts()
        info, scale = self.adapter.describe(), 4 if self.options.full else 1
        return text_prompts(
            self._tokenizer,
            self.options.prompts,
            _REAL_NEW_TOKENS * scale,
            count=_REAL_PROMPTS * scale,
            seed=self.options.seed,
            eos_tokens=info.eos_tokens,
            vocab_size=info.vocab_size,
            context=info.context,
        )

    def oracle(self, settings: Settings) -> Oracle:
        dtype = "float64" if self.bundled or settings.dtype == "float64" else "float32"
        return self._oracle(
            self.adapter.target_folder(settings), dtype, MODELS, "cpu" if self.bundled else settings.device
        )

    def draft_oracle(self, settings: Settings) -> DraftOracle | None:
        if settings.drafter is None:
            return None
        kind = "draft_model" if settings.drafter == OWN_DRAFTER else settings.drafter
        return self.oracle(settings).drafter(kind, self.adapter.draft_folder(settings))

    def reference(self, settings: Settings) -> Oracle:
        return self.oracle(settings)

    def tolerance(self, settings: Settings) -> Tolerance:
        logit, kv = (_ERRORS if self.bundled else _REAL_ERRORS)[settings.dtype]
        draft = 2 * logit * settings.num_steps
        if self.bundled:
            depth = math.sqrt(max(settings.num_steps / 3, 1))
            draft = _DRAFT_ERRORS[settings.dtype] * _QUIETER.get(str(settings.drafter), 1) * depth
        if settings.dtype == "float64":
            return Tolerance(logit, regret=0, kv=kv, between_settings=logit, draft=draft)
        noisy = Tolerance(logit, regret=2 * logit, kv=kv, draft=draft)
        # Tensor parallelism changes the order of sums, and no server promises identical bits.
        bit_identical = settings.backend == "triton" and claims_bit_identity(settings) and settings.tp == 1
        return replace(noisy, between_settings=0) if bit_identical and self.options.observe == "trace" else noisy

    @cached_property
    def _tokenizer(self) -> FolderTokenizer:
        return FolderTokenizer(self.adapter.target_folder(self.settings))

    def decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens)

    def environment(self) -> dict[str, str]:
        settings = self.settings
        facts = {
            "engine": "reference",
            "dtype": settings.dtype,
            "backend": settings.backend,
            "observe": self.options.observe,
        }
        if self.options.prompts and isinstance(self.prompts, TextPrompts):
            facts["prompts_left_out"] = self.prompts.left_out
        return facts | {"model": self.options.model or "bundled", "draft": self.options.draft or settings.drafter or ""}

    def close(self) -> None:
        self.adapter.close()
        self._faults.close()
