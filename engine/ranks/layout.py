"""Which rank does what, and the splits that are refused."""

from dataclasses import dataclass, replace
from itertools import product

from specparity.engine.errors import InputError
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.config import ModelConfig
from specparity.engine.settings import Settings


class UnsupportedSplit(InputError):
    """The model cannot be spread over the ranks as the settings ask."""


@dataclass(frozen=True)
class Place:
    replica: int
    stage: int
    shard: int


def places(settings: Settings) -> list[Place]:
    """By rank."""
    return [Place(*place) for place in product(range(settings.dp), range(settings.pp), range(settings.tp))]


def peers(settings: Settings, rank: int, *varying: str) -> tuple[int, ...]:
    """The ranks whose places differ from this one's in the named fields at most."""
    keys = [replace(place, **dict.fromkeys(varying, 0)) for place in places(settings)]
    return tuple(other for other, key in enumerate(keys) if key == keys[rank])


def leader(settings: Settings, replica: int) -> int:
    """The rank whose drafts and choices count: the first shard of the last stage."""
    return places(settings).index(Place(replica, settings.pp - 1, 0))


def stage_layers(stage: int, stages: int, depth: int) -> range:
    return range(stage * depth // stages, (stage + 1) * depth // stages)


def split_sizes(model: Checkpoint) -> dict[str, int]:
    """The entries of a config that tensor parallelism divides."""
    config = ModelConfig.of(model)
    sizes = {
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "intermediate_size": config.intermediate,
    }
    return sizes | {name: model.size(name) for name in ["moe_intermediate_size"] if name in model.config}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UnsupportedSplit(message)


def check_split(settings: Settings, target: Checkpoint, draft: Checkpoint | None) -> None:
    tp, pp, dp = settings.tp, settings.pp, settings.dp
    _require(settings.device == "cpu" or not settings.graphs, "graphs=True on several ranks needs device=cpu")
    for model in filter(None, (target, draft)):
        for name, size in split_sizes(model).items():
            repeats = name == "num_key_value_heads" and tp % size == 0
            _require(size % tp == 0 or repeats, f"tp={tp} does not divide {name}={size} of {model.folder}")
        hidden = ModelConfig.of(model).hidden
        _require(hidden % dp == 0, f"dp={dp} does not divide hidden_size={hidden} of {model.folder}")
    kinds = ModelConfig.of(target).layer_types
    _require(pp <= len(kinds), f"pp={pp} is more than the {len(kinds)} layers of {target.folder}")
    # Each stage runs the scheduler, and one without a pool of states would decide differently.
    recurrent = {"linear_attention" in (kinds[n] for n in stage_layers(s, pp, len(kinds))) for s in range(pp)}
    _require(len(recurrent) == 1, f"pp={pp} leaves a stage of {target.folder} without a recurrent layer")
