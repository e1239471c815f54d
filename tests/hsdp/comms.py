"""Custom collectives with FSDP2's interface, which count their calls."""

import torch
import torch.distributed as dist


class CountingComm:
    """Both an all-gather and a reduce-scatter. It may hand out the same memory again, as a pool does."""

    def __init__(self, returns_work=False, reuses=False):
        self.calls, self._returns_work, self._reuses, self._memory = 0, returns_work, reuses, {}

    def allocate(self, size, *, dtype, device):
        if not self._reuses or (size, dtype) not in self._memory:
            self._memory[size, dtype] = torch.empty(size, dtype=dtype, device=device)
        return self._memory[size, dtype]

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        self.calls += 1
        own = {each.untyped_storage().data_ptr() for each in self._memory.values()}
        assert {each.untyped_storage().data_ptr() for each in (output_tensor, input_tensor)} <= own
        if op is None:
            return dist.all_gather(
                list(output_tensor.chunk(group.size())), input_tensor.clone(), group, self._returns_work
            )
        parts = list(input_tensor.chunk(group.size()))
        return dist.reduce_scatter(output_tensor, parts, op, group, self._returns_work)
