"""Even for a synchronous save, Megatron-Core starts a process on each rank just to hold a queue of results.

That process imports our main module again, and with it all libraries. The writers are threads, so a plain queue does.
"""

import queue

from spmd_rl.compat.versions import require


def apply() -> None:
    require("megatron-core")
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()
