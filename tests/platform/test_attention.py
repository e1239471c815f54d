"""Attention within documents beside dense attention in fp64, and the trial that guards a device's kernel."""

import random
import warnings
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hyper_parallel.cli.check_kernels import attention_checks
from hyper_parallel.platform import AttentionKernel, Kernels
from hyper_parallel.platform.attention.documents import Documents, read_bounds
from hyper_parallel.platform.attention.operator import causal_attention
from hyper_parallel.platform.attention.trial import choose_kernel
from hyper_parallel.platform.attention_tiles import tile
from tests.legs import leg_platform


def dense(query, key, value, lengths, window, scale):
    """The textbook's formula, on (batch, heads, length, size)."""
    batch, heads, length, _ = query.shape
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).view(batch, 1, length)
    back = torch.arange(length)[:, None] - torch.arange(length)
    seen = (document[..., None] == document[..., None, :]) & (back >= 0) & (back < (window or length))
    key, value = (x.repeat_interleave(heads // x.size(1), 1) for x in (key, value))
    return (query @ key.mT * scale).masked_fill(~seen, -torch.inf).softmax(-1) @ value


def assert_like_dense(lengths, window=0, dtype=torch.float32, batch=1, heads=(4, 2), sizes=(8, 8)):
    device, length, generator = leg_platform().device, sum(lengths) // batch, torch.Generator().manual_seed(0)
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1]), (heads[0], sizes[1])
    *inputs, grad = (torch.randn(batch, n, length, size, generator=generator).to(dtype) for n, size in shapes)
    ours, exact = ([x.to(to).clone().requires_grad_() for x in inputs] for to in (device, torch.float64))
    found = causal_attention(*ours, Documents(list(accumulate(lengths, initial=0)), device), window, 0.4)
    expected = dense(*exact, lengths, window, 0.4)
    found.backward(grad.to(device))
    expected.backward(grad.double())
    pairs = [(found, expected), *((x.grad, y.grad) for x, y in zip(ours, exact, strict=True))]
    for actual, wanted in pairs:
        error = (actual.detach().cpu().double() - wanted).norm()
        assert error <= (1e-5 if dtype == torch.float32 else 1e-2) * max(1, wanted.norm()), (lengths, window)


@pytest.fixture
def use_kernel(monkeypatch):
    return lambda kernel: monkeypatch.setattr(leg_platform().kernels, "attention", kernel)


@pytest.mark.every_platform
@pytest.mark.filterwarnings("error:Attention uses")
@pytest.mark.parametrize("is_portable", [False, True], ids=["own", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_random_documents_and_windows(use_kernel, is_portable, dtype):
    if is_portable:
        use_kernel(Kernels.attention)
    draw = random.Random(0)
    for _ in range(8):
        row = draw.choices([1, 2, 7, 7, 64, 65, 200], k=draw.randint(1, 5))
        lengths, window = row + draw.sample(row, len(row)), draw.choice([0, 0, 2, 6, 64, 100])
        assert_like_dense(lengths, window, dtype, 2, draw.choice([(4, 2), (3, 3), (4, 1)]))


@pytest.mark.every_platform
@pytest.mark.filterwarnings("error:Attention uses")
@pytest.mark.parametrize(
    "case",
    [
        {"lengths": [16] * 4},
        {"lengths": [1100], "window": 512, "heads": (1, 1)},
        {"lengths": [5, 11], "sizes": (12, 6)},
        {"lengths": [5, 11], "sizes": (264, 264)},
    ],
    ids=["equal lengths", "a wide window", "values of another size", "wide heads"],
)
def test_unusual_shapes(case):
    assert_like_dense(**case, dtype=torch.bfloat16 if case.get("sizes") != (264, 264) else torch.float32)


@pytest.mark.every_platform
def test_the_platforms_own_kernel_is_the_one_that_runs():
    kernel, query = leg_platform().kernels.attention, torch.empty(8, dtype=torch.bfloat16)
    for has_window in (False, True):
        assert choose_kernel(query.to(leg_platform().device), has_window).kernel is kernel


class Wrong(AttentionKernel):
    name = "wrong"

    def __init__(self, change, backward_only=False):
        self.change, self.backward_only = change, backward_only

    def forward(self, query, key, value, pattern):
        return super().forward(query, key, value, pattern if self.backward_only else self.change(pattern))

    def backward(self, grad, inputs, out, statistics, pattern):
        return super().backward(grad, inputs, out, statistics, self.change(pattern))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (Wrong(lambda p: replace(p, window=p.window + 1)), "output differs"),
        (Wrong(lambda p: replace(p, window=p.window - 1), backward_only=True), "query gradient differs"),
        (Wrong(lambda p: replace(p, bounds=(0, *p.bounds[2:]))), "output differs"),
        (Wrong(lambda p: replace(p, scale=8**-0.5)), "output differs"),
        (Wrong(lambda p: replace(p, scale=torch.nan)), "differs"),
        (Wrong(lambda p: 1 / 0), "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_is_announced_once_and_not_used(use_kernel, kernel, words, dtype):
    use_kernel(kernel)
    with pytest.warns(UserWarning, match=f"portable kernel, since the wrong kernel.*{words}"):
        assert_like_dense([3, 40, 9], 6, dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_like_dense([30, 2], 6, dtype)


def test_check_fails_on_a_wrong_kernel(use_kernel):
    use_kernel(Wrong(lambda pattern: replace(pattern, window=2 * pattern.window)))
    (check,) = attention_checks(leg_platform()).values()
    with pytest.raises(Exception, match="differs from the portable one's .* with a window"):
        check()


def test_the_trial_draws_from_no_global_generator(use_kernel):
    use_kernel(Wrong(lambda pattern: pattern))
    before = torch.get_rng_state()
    assert choose_kernel(torch.empty(8), True).kernel.name == "wrong"
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("within", ["a checkpoint", "inference mode"])
@pytest.mark.parametrize("is_portable", [False, True], ids=["trial", "portable"])
def test_the_first_call_may_come_within(use_kernel, within, is_portable):
    use_kernel(AttentionKernel() if is_portable else Wrong(lambda pattern: pattern))
    query = torch.randn(1, 2, 6, 8, requires_grad=True)
    expected = dense(query, query, query, [2, 4], 0, 8**-0.5)

    def attend(query):
        return causal_attention(query, query, query, Documents([0, 2, 6], query.device))

    if within == "inference mode":
        with torch.inference_mode():
            torch.testing.assert_close(attend(query), expected)
    else:
        found = checkpoint(attend, query, use_reentrant=False)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), query) for each in (found, expected)))


def test_under_autocast_it_computes_in_that_dtype():
    query, value = torch.randn(1, 2, 6, 8), torch.randn(1, 2, 6, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = causal_attention(query, query, value, Documents([0, 2, 6], query.device))
    expected = dense(query, query, value.float(), [2, 4], 0, 8**-0.5)
    torch.testing.assert_close(found, expected.bfloat16(), atol=3e-2, rtol=0)


def test_documents_of_another_batch_are_refused():
    query = torch.randn(1, 2, 6, 8)
    with pytest.raises(ValueError, match="have 5 tokens"):
        causal_attention(query, query, query, Documents([0, 5], query.device))


def test_positions_and_chunks_give_bounds():
    positions = torch.tensor([[0, 1, 2, 0, 0, 1], [2, 3, 4, 5, 6, 2]])
    documents = Documents.of_positions(positions, positions.device)
    assert read_bounds(documents.on_host) == (0, 3, 4, 6, 11, 12)
    assert read_bounds(documents.in_chunks(2).on_host) == (0, 2, 3, 4, 6, 8, 10, 11, 12)


@pytest.mark.parametrize(("length", "window", "calls"), [(256, 0, 1), (2**15, 128, 5), (2**15, 4096, 17)])
def test_work_and_memory_follow_the_documents_and_the_window(length, window, calls):
    batches = tile(tuple(range(0, 2**15 + 1, length)), window)
    assert len(batches) <= calls and all(tiles.count * tiles.keys <= 2**15 for tiles in batches)
    assert sum(t.count * t.queries * t.keys for t in batches) <= 2**15 * 1.5 * (window or length)


def test_the_operator_is_registered_as_torch_demands():
    inputs = [torch.randn(6, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    documents = Documents([0, 2, 6], inputs[0].device)
    arguments = *inputs, documents.on_host, documents.on_device, 3, 0.5
    torch.library.opcheck(torch.ops.hyper_parallel.attention, arguments)
