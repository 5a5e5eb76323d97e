"""Finding faults and harmless changes by name, and planting them."""

import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from importlib import import_module

from specparity.engine.errors import insist
from specparity.harness import faults
from specparity.harness.faults.definition import Change, wrapped


def catalogue() -> dict[str, Change]:
    names = (module.name for module in pkgutil.iter_modules(faults.__path__) if not module.ispkg)
    values = (value for name in names for value in vars(import_module(f"{faults.__name__}.{name}")).values())
    return {value.name: value for value in values if isinstance(value, Change)}


def named(names: Iterable[str]) -> list[Change]:
    known, distinct = catalogue(), list(dict.fromkeys(names))
    for name in distinct:
        near = ", ".join(get_close_matches(name, known, cutoff=0.5))
        advice = f"the nearest: {near}" if near else "`specparity faults --list` names them"
        insist(name in known, f"no fault is called {name!r}; {advice}")
    return [known[name] for name in distinct]


@contextmanager
def planted(names: Iterable[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for change in named(names) if names else ():
            stack.enter_context(wrapped(change.wrappers()))
        yield
