"""Which failure is a cause, and which only a consequence."""

import pytest
import torch.distributed as dist

from spmd_rl.errors import is_lost_peer


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [
        (dist.DistBackendError("ncclUnhandledCudaError: Cuda failure 'out of memory'"), False),
        (dist.DistBackendError("ncclInvalidUsage: Duplicate GPU detected"), False),
        (dist.DistBackendError("ncclRemoteError: A call failed possibly due to a remote process exiting"), True),
        (dist.DistBackendError("retrieving ncclUniqueId, but store->get('0') got error: Connection reset"), True),
        (dist.DistNetworkError("Failed to recv, got 0 bytes"), True),
        (ConnectionError("Connection refused by the judge"), False),
    ],
)
def test_only_a_lost_connection_is_blamed_on_another_rank(error, is_lost):
    assert is_lost_peer(error) == is_lost
