"""A toy model of bytes with n-gram speculation, which can be given the flaws that real engines have had."""

import functools
import zlib
from dataclasses import dataclass, field

import numpy as np

EOS = 0
VOCAB = 256
_PRINTABLE = np.array([token == ord(" ") or chr(token) in "abcdefghijklmnopqrstuvwxyz" for token in range(VOCAB)])


def encode(text):
    return list(text.encode())


def decode(tokens):
    return bytes(token for token in tokens if token != EOS).decode(errors="replace")


def _random(*tokens):
    return np.random.default_rng(zlib.crc32(bytes(tokens)))


def _copied(tokens, width):
    """What followed the last `width` tokens when they last occurred."""
    start = bytes(tokens[:-1]).rfind(bytes(tokens[-width:])) if len(tokens) > width else -1
    return list(tokens[start + width :]) if start >= 0 else []


@functools.lru_cache(maxsize=1 << 16)
def _logits(tokens, adapter):
    logits = np.where(_PRINTABLE, _random(adapter, *tokens).normal(0, 2, VOCAB), -12.0 - np.arange(VOCAB) / 100)
    for token in _copied(tokens, 4)[:1]:
        logits[token] = logits.max() + (3.0 if _copied(tokens, 7) else _random(*tokens, 1).normal(0.5, 1.5))
    return logits


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


@dataclass
class Job:
    prompt: list
    limit: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stops: tuple = ()
    stop_tokens: tuple = (EOS,)
    bias: tuple = ()
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    adapter: int = 0


@dataclass
class Done:
    tokens: list = field(default_factory=list)
    raw: list = field(default_factory=list)
    shaped: list = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    reason: str = ""
    text: str = ""


@dataclass
class Engine:
    drafts: int = 0
    flaw: str = ""
    """`accepts_near`, `takes_runner_up`, `overruns_limit`, `passes_stop` or `skips_penalty`."""
    noise: float = 0.0
    """The spread of an error that every logit has, which differs with `noise_seed`."""
    noise_seed: int = 0

    def run(self, job):
        done, random = Done(), np.random.default_rng(job.seed)
        while not done.reason:
            draft = _copied(job.prompt + done.tokens, 2)[: self.drafts] if done.tokens else []
            done.drafted += len(draft)
            for proposed in [*draft, None]:
                token = self._next(job, done, random, proposed)
                done.accepted += token == proposed
                done.reason = self._reason(job, done, inside_run=token == proposed)
                if done.reason or token != proposed:
                    break
        text = decode(done.tokens)
        done.text = text[: min((text.find(stop) for stop in job.stops if stop in text), default=None)]
        return done

    def _next(self, job, done, random, proposed):
        context = job.prompt + done.tokens
        raw = _logits(tuple(context), job.adapter)
        if self.noise:
            raw = raw + _random(self.noise_seed, 7, *context).normal(0, self.noise, VOCAB)
        shaped = raw.copy()
        for token, bias in job.bias:
            shaped[token] += bias
        if not (self.flaw == "skips_penalty" and proposed is not None):
            counts = np.bincount(context, minlength=VOCAB)
            shaped = np.where(
                counts == 0, shaped, np.where(shaped > 0, shaped / job.repetition, shaped * job.repetition)
            )
            shaped -= counts * job.frequency + (counts > 0) * job.presence
        order = np.argsort(-shaped, kind="stable")
        token = int(order[0]) if job.temperature == 0 else _sample(job, shaped, order, random)
        if self.flaw == "accepts_near" and proposed in order[:10]:
            token = proposed
        if self.flaw == "takes_runner_up" and len(context) % 3 == 0 and shaped[token] - shaped[order[1]] < 0.95:
            token = int(order[1])
        done.tokens.append(token)
        done.raw.append(log_softmax(raw))
        done.shaped.append(log_softmax(shaped))
        return token

    def _reason(self, job, done, inside_run):
        if done.tokens[-1] in job.stop_tokens:
            return "eos"
        if any(stop in decode(done.tokens) for stop in job.stops) and not (inside_run and self.flaw == "passes_stop"):
            return "word"
        if len(done.tokens) >= job.limit and not (inside_run and self.flaw == "overruns_limit"):
            return "limit"
        return ""


def _sample(job, shaped, order, random):
    kept = order[: job.top_k if job.top_k > 0 else None]
    chances = np.exp(log_softmax(shaped[kept] / job.temperature))
    chances[np.cumsum(chances) - chances >= job.top_p] = 0
    return int(random.choice(kept, p=chances / chances.sum()))
