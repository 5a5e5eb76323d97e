"""The public Python interface: what suites and clients import. `public.py` lists it.

It is loaded on first use, because every pytest run in an environment that has specparity imports this package.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specparity.harness.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        private = name.startswith("_") and name != "__all__"
        if not private and not find_spec(f"{__name__}.{name}"):
            public = import_module(f"{__name__}.public")
            if name in ("__all__", *public.__all__):
                return getattr(public, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
