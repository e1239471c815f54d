"""The clauses that one rank checks alone: streams, events, dtype sizes and capabilities."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from hyper_parallel._torch_compat import foreach_add_, foreach_mul_
from hyper_parallel.platform.contract.expect import expect, expect_equal
from hyper_parallel.platform.interface import Platform, Stream


def fill_late(tensor: torch.Tensor, value: float) -> None:
    """Fill `tensor` after some busy work, so that on a real device a missing wait reads the old values."""
    busy = torch.zeros(16 if tensor.is_cpu else 2**25, device=tensor.device)
    for _ in range(32):
        busy.add_(1)
    tensor.fill_(value)


def _current_stream(platform: Platform) -> None:
    before, outer, inner = platform.current_stream(), platform.new_stream(), platform.new_stream()
    expect(before != outer != inner, "new_stream() gives a stream that is already in use")
    with platform.stream(outer):
        try:
            with platform.stream(inner):
                expect(platform.current_stream() == inner, "stream() does not make its stream current")
                raise InterruptedError
        except InterruptedError:
            expect(platform.current_stream() == outer, "stream() is not undone after an exception")
    expect(platform.current_stream() == before, "stream() is not undone at its end")


def _hand_over(order: Callable[[Platform, Stream], object], platform: Platform) -> None:
    data, producer = torch.zeros(256, device=platform.device), platform.new_stream()
    for value in (1.0, 2.0):
        producer.wait_stream(platform.current_stream())
        with platform.stream(producer):
            fill_late(data, value)
        order(platform, producer)
        expect_equal(data.clone(), value, "the consumer overtook the producer")


def _record_and_wait(platform: Platform, producer: Stream) -> None:
    event = platform.new_event()
    event.record()
    with platform.stream(producer):
        event.record()
    event.wait()


def _name_both_streams(platform: Platform, producer: Stream) -> None:
    event, consumer = platform.new_event(), platform.current_stream()
    expect(producer.record_event(event) is event, "record_event(event) does not return that event")
    with platform.stream(platform.new_stream()):
        event.record(producer)
        event.wait(consumer)


def _query(platform: Platform) -> None:
    event = platform.new_event()
    expect(event.query(), "an event that was never recorded is not done")
    platform.current_stream().wait_event(event)
    fill_late(torch.zeros(1, device=platform.device), 1)
    event.record()
    event.synchronize()
    expect(event.query(), "an event is not done after its synchronize()")


def _dtype_sizes(platform: Platform) -> None:
    for dtype in (
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.bool,
    ):
        actual, stated = (
            torch.empty(512, dtype=dtype, device=platform.device).nbytes // 512,
            platform.dtype_size(dtype),
        )
        expect(stated == actual, f"dtype_size({dtype}) is {stated}, but an element takes {actual} bytes")


def _refill_storage(platform: Platform) -> None:
    tensor = torch.ones(256, device=platform.device)
    view, storage = tensor[128:], tensor.untyped_storage()
    storage.resize_(0)
    expect(storage.nbytes() == 0, "resize_(0) frees nothing")
    storage.resize_(tensor.nbytes)
    tensor.fill_(2)
    expect_equal(view, 2, "a view of refilled storage")
    expect(platform.peak_memory_bytes() >= tensor.nbytes, "peak_memory_bytes() is less than one tensor")


def _random_state(platform: Platform) -> None:
    state = platform.get_rng_state()
    first = torch.rand(16, device=platform.device)
    platform.set_rng_state(state)
    expect_equal(torch.rand(16, device=platform.device), first, "random numbers from a restored state")


def _capabilities(platform: Platform) -> None:
    can, device = platform.capabilities, platform.device
    expect(can.matmul_dtype in (torch.bfloat16, torch.float32), "matmul_dtype is neither bf16 nor fp32")
    expect(torch.uint8 in can.wire_dtypes, "wire_dtypes lacks uint8, which is needed to send other dtypes")
    expect(
        can.alignment_bytes >= 8 and can.alignment_bytes.bit_count() == 1,
        "alignment_bytes is not 8, 16, 32...",
    )
    expect(can.pack_below_bytes >= 0, "pack_below_bytes is negative")
    expect(can.peak_flops is None or can.peak_flops > 0, "peak_flops is not positive")
    tensors = [torch.ones(size, device=device) for size in (3, 5)]
    if can.foreach:
        foreach_add_(tensors, 1.0)
        expect_equal(torch.cat(tensors), 2, "foreach")
    if can.foreach_tensor_scalar:
        foreach_mul_(tensors, torch.zeros((), device=device))
        expect_equal(torch.cat(tensors), 0, "foreach_tensor_scalar")
    if can.fused_adamw:
        weight = torch.zeros(4, device=device, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], lr=1.0, fused=True).step()
        expect_equal(weight.detach().round(decimals=3), -1, "fused_adamw")
    if can.pinned_memory:
        pinned, data = torch.zeros(256, device="cpu", pin_memory=True), torch.zeros(256, device=device)
        fill_late(data, 3)
        pinned.copy_(data, non_blocking=True)
        platform.current_stream().synchronize()
        expect_equal(pinned, 3, "a copy to pinned memory")


def _symmetric_product(platform: Platform) -> None:
    # Small whole numbers, so that every product is exact in bf16.
    left = (torch.arange(2 * 32 * 48, device="cpu") % 5 % 3 - 1).view(2, 32, 48).float()
    on_device = left.to(platform.device, platform.capabilities.matmul_dtype)
    out = on_device.new_empty(2, 32, 32)
    platform.kernels.symmetric_product(out, on_device, on_device.mT)
    expect_equal(out, left @ left.mT, "symmetric_product")


CLAUSES: dict[str, Callable[[Platform], None]] = {
    "streams: current stream": _current_stream,
    "streams: wait_stream": partial(_hand_over, lambda p, producer: p.current_stream().wait_stream(producer)),
    "streams: wait_event": partial(
        _hand_over, lambda p, producer: p.current_stream().wait_event(producer.record_event())
    ),
    "streams: synchronize one": partial(_hand_over, lambda p, producer: producer.synchronize()),
    "streams: synchronize all": partial(_hand_over, lambda p, producer: p.synchronize()),
    "events: record again, and wait": partial(_hand_over, _record_and_wait),
    "events: on named streams": partial(_hand_over, _name_both_streams),
    "events: synchronize": partial(_hand_over, lambda p, producer: producer.record_event().synchronize()),
    "events: query": _query,
    "device: dtype sizes": _dtype_sizes,
    "device: free and refill storage": _refill_storage,
    "device: random state": _random_state,
    "device: capabilities": _capabilities,
    "device: symmetric product": _symmetric_product,
}
