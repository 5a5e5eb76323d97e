"""The CPU's counterpart of a CUDA graph: operations recorded once, and replayed without the code that issued them.

As in a CUDA graph, tensors from outside are bound by address, and every branch and size is frozen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

_READERS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "tolist", "numpy", "__array__")
_DYNAMIC_SHAPES = ("nonzero", "masked_select", "unique")


class HostRead(RuntimeError):
    """A value would have been frozen into the graph."""


def _refuse_host_read(name: str) -> None:
    if name in _READERS or name in _DYNAMIC_SHAPES:
        raise HostRead(f"{name} reads a tensor on the host while a graph is being captured")


class _Made(int):
    """The number of a tensor that an earlier operation of the recording makes."""


@dataclass(slots=True)
class _Call:
    op: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[int]
    last_uses: list[int] = field(default_factory=list)


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse_host_read(func.__name__)
        return func(*args, **(kwargs or {}))


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []
        self.made: list[Tensor] = []  # kept alive, so that no id is used twice
        self.numbers: dict[int, _Made] = {}
        self.last_user: dict[int, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default guards against torch.compile by importing it, which takes seconds

    def refer(self, arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return [self.refer(item) for item in arg]
        number = self.numbers.get(id(arg))
        if number is None:
            return arg
        self.last_user[number] = len(self.calls)
        return number

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse_host_read(func.overloadpacket.__name__)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, int):  # a size or a flag
            return result
        call = _Call(func._op, self.refer(args), {name: self.refer(arg) for name, arg in (kwargs or {}).items()}, [])
        for tensor in result if isinstance(result, list | tuple) else [result]:
            self.numbers[id(tensor)] = number = _Made(len(self.made))
            self.last_user[number] = len(self.calls)
            self.made.append(tensor)
            call.results.append(number)
        self.calls.append(call)
        return result

    def call_on_replay(self, function: Callable[[Tensor], Tensor], x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Records `function(x)` as one operation, without running it. Until a replay its result is zeros."""
        result = x.new_zeros(shape)
        call = self.calls[-1]
        call.op, call.args, call.kwargs = function, call.args[:1], {}
        return result


def open_recording() -> _Recording | None:
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, _Recording) else None


def _bind(args: list[Any], made: dict[int, Any]) -> list[Any]:
    return [made[arg] if type(arg) is _Made else _bind(arg, made) if type(arg) is list else arg for arg in args]


class RecordedGraph:
    def __init__(self, body: Callable[[], None]) -> None:
        with _NoHostReads(), _Recording() as recording:
            body()
        self.calls: list[_Call] = recording.calls
        self.replays = 0
        for number, user in recording.last_user.items():
            self.calls[user].last_uses.append(number)

    def replay(self) -> None:
        self.replays += 1
        made: dict[int, Any] = {}
        for call in self.calls:
            kwargs = call.kwargs and dict(zip(call.kwargs, _bind([*call.kwargs.values()], made), strict=True))
            result = call.op(*_bind(call.args, made), **kwargs)
            if type(result) is Tensor or result is None:
                made[call.results[0]] = result
            else:
                made.update(zip(call.results, result, strict=True))
            for number in call.last_uses:
                del made[number]
