"""Both executors on an NVIDIA GPU. Each test leans on as little as it can, to point at one fault."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegate as tg
from tests.lowering.host.launches import module_with, result_of
from tilegate.runtime import devices
from tilegate.tools.bench.calls import through_iree

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

ROWS = tg.Spec(("T", 64), "f32")
BUSY_CYCLES = 200_000_000  # keeps a stream busy for about a tenth of a second


def polynomial(a, b):
    """Three launches, two of which write to the workspace."""
    return (a + b) * a + b


@pytest.fixture(scope="module")
def module():
    return tg.compile(polynomial, ROWS, ROWS)


def on_stream(module, *tensors):
    return module(*tensors)


executors = pytest.mark.parametrize("call", [through_iree, on_stream])


def whole_numbers(tokens, seed=0):
    """Small enough that f32 arithmetic on them is exact."""
    return torch.randint(-9, 9, (tokens, 64), generator=torch.Generator().manual_seed(seed)).float().cuda()


def test_the_driver_and_torch_describe_the_same_gpu():
    gpu, properties = devices.nvidia_gpus()[0], torch.cuda.get_device_properties(0)
    assert gpu.chip == f"sm_{properties.major}{properties.minor}"
    assert gpu.multiprocessors == properties.multi_processor_count
    assert devices.best_target() == ("sm_90a" if gpu.chip == "sm_90" else "sm_80")


@executors
@pytest.mark.parametrize("tokens", [0, 1, 1000])
def test_tensors_in_and_tensors_out(module, call, tokens):
    a, b = whole_numbers(tokens), whole_numbers(tokens, seed=1)
    assert torch.equal(call(module, a, b), polynomial(a, b))


@executors
def test_strided_and_unaligned_tensors(module, call):
    a, b = whole_numbers(64).T, whole_numbers(65).flatten()[1:4097].view(64, 64).requires_grad_()
    assert torch.equal(call(module, a, b), polynomial(a, b))


@executors
def test_an_aligned_tensor_is_not_copied(call):
    double, x = tg.compile(lambda x: x + x, ROWS), whole_numbers(2**14)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(double, x)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * x.nbytes


@executors
def test_a_call_is_ordered_against_the_callers_stream(module, call):
    ready = whole_numbers(1000)
    late, expected = torch.zeros_like(ready), polynomial(ready, ready)
    call(module, ready, ready)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        late.copy_(ready)
        result = call(module, late, late).clone()
        late.zero_()
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@executors
def test_a_new_thread_can_call(module, call):
    a = whole_numbers(100)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call, module, a, a).result(), polynomial(a, a))


@pytest.mark.parametrize("tokens", [0, 100])
def test_host_arrays_come_back_as_host_arrays(module, tokens):
    a = whole_numbers(tokens).cpu()
    assert torch.equal(module(a, a), polynomial(a, a))
    np.testing.assert_array_equal(module(a.numpy(), a.numpy()), polynomial(a, a).numpy(), strict=True)


def test_fixed_sizes_and_outputs_that_no_kernel_writes():
    def spread(a):
        y = a * a
        return y.reshape(-1), y, a

    module = tg.compile(spread, whole_numbers(5), target="sm_80")
    for a in (whole_numbers(5), whole_numbers(5, seed=1)):
        assert all(map(torch.equal, module(a), spread(a)))


def test_a_saved_module_runs(module, tmp_path):
    a = whole_numbers(10)
    module.save(tmp_path / "polynomial.vmfb")
    assert torch.equal(tg.load(tmp_path / "polynomial.vmfb")(a, a), polynomial(a, a))


def test_an_eager_call_does_not_wait_for_the_gpu():
    logits = whole_numbers(10)
    tg.route(logits, 2)
    torch.cuda._sleep(5 * BUSY_CYCLES)
    tg.route(logits, 2)
    assert not torch.cuda.current_stream().query()


def test_a_cuda_graph_replays_with_new_values(module):
    a, graph = whole_numbers(100), torch.cuda.CUDAGraph()
    on_stream(module, a, a)
    with torch.cuda.graph(graph):
        result = on_stream(module, a, a)
    a.copy_(whole_numbers(100, seed=1))
    graph.replay()
    assert torch.equal(result, polynomial(a, a))


@executors
def test_a_repeated_call_is_replayed_on_new_values(call):
    reads = [[0], [1], [0, 2], [1, 3], [4]]
    chain, x = tg.compile(module_with(reads, "sm_80")), whole_numbers(3)
    for seed in range(8):
        x.copy_(whole_numbers(3, seed))
        assert torch.equal(call(chain, x), result_of(reads, x))


@executors
def test_a_long_chain_keeps_its_order_although_variants_are_skipped(call):
    def rotate(x, w):
        for _ in range(50):
            x = x @ w.T
        return x

    x, w = whole_numbers(1).half(), torch.eye(64).roll(1, 0).half().cuda()
    module = tg.compile(rotate, tg.Spec(("T", 64), "f16"), w)
    for step in range(4):
        assert torch.equal(call(module, x.roll(step, 1), w), x.roll(step + 50, 1))


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_model_joins_a_cuda_graph_wherever_its_weights_lie(home):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(5))).requires_grad_(False)
    module, x, graph = tg.compile(model.to(home), ROWS), whole_numbers(7), torch.cuda.CUDAGraph()
    called = [module(x).cpu() for _ in range(4)]
    with torch.cuda.graph(graph):
        result = module(x)
    for each in called:
        torch.testing.assert_close(each, model(x.to(home)).cpu(), atol=1e-4, rtol=0)
    x.copy_(whole_numbers(7, seed=1))
    graph.replay()
    torch.testing.assert_close(result.to(home), model(x.to(home)), atol=1e-4, rtol=0)


def test_wide_indices_do_not_wrap():
    wide = torch.tensor([1, 2**32, -(2**32)], device="cuda")
    result = tg.compile(lambda indices: indices, tg.Spec(("P",), "i32"))(wide)
    assert result.tolist() == [1, 2**31 - 1, -(2**31)]


def test_the_wrong_device_is_named(module):
    a = whole_numbers(1)
    with pytest.raises(tg.InputError, match="b: got an array on cpu; expected it on cuda:0, where a is"):
        module(a, a.cpu())
    with pytest.raises(tg.InputError, match="a: got an array on cuda:0; expected it on cpu"):
        tg.compile(lambda a: a, ROWS, target="cpu")(a)
