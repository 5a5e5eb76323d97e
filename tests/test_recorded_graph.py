"""A recorded graph behaves as a CUDA graph does."""

import pytest
import torch

from specparity.engine.graphs.recorded import HostRead, RecordedGraph


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.inference_mode():
        yield request.param


def capture(device, body):
    if device == "cpu":
        return RecordedGraph(body)
    from specparity.engine.graphs.cuda import CudaCapture

    return CudaCapture()(body)


def test_replay_sees_updates_in_place_but_no_python(device):
    state = {"x": torch.ones(3, device=device), "scale": 2, "calls": 0}
    out = torch.zeros(3, device=device)

    def body():
        state["calls"] += 1
        out.copy_(torch.cat([state["x"][:1], state["x"][1:].sort(descending=True).values]) * state["scale"])

    graph, calls, captured = capture(device, body), state["calls"], state["x"]
    captured.copy_(torch.tensor([1.0, 2.0, 3.0]))
    state.update(scale=100, x=torch.zeros(3, device=device))
    graph.replay()
    assert out.tolist() == [2.0, 6.0, 4.0]
    assert state["calls"] == calls


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, bool, int])
def test_a_host_read_during_capture_is_an_error(read):
    x = torch.ones(1)
    with torch.inference_mode(), pytest.raises(HostRead):
        RecordedGraph(lambda: read(x + 1))


def test_intermediates_are_not_kept():
    x, out = torch.ones(1000), torch.zeros(())
    with torch.inference_mode():
        graph = RecordedGraph(lambda: out.copy_((x * 2 + 1).sum()))
    kept = [arg for call in graph.calls for arg in call.args if isinstance(arg, torch.Tensor)]
    assert {id(tensor) for tensor in kept} == {id(x), id(out)}
