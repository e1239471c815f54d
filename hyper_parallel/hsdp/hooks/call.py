"""One run of a unit's forward."""

from __future__ import annotations

from hyper_parallel.hsdp.state import HSDPState


class ForwardCall:
    def __init__(self, state: HSDPState, root: HSDPState, parent: ForwardCall | None) -> None:
        self.state, self.root = state, root
        self.chain: tuple[ForwardCall, ...] = (*parent.chain, parent) if parent else ()
        """The calls that enclose this one, outermost first."""
        self.time = [root._root_scope.agreement.meetings, 2**62, -len(self.chain)]
        """When it returned. Backward goes from later to earlier."""
        self.is_running = True
        self.has_backward = False
        self.served_in: int | None = None
        """The call of autograd that has just made its weights ready, and nobody else's since."""
