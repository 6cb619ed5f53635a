"""torch's checkpoint writer keeps the host's copy of every tensor until it has written the last.

Only its safetensors format needs that. For a GPU's optimizer the copies are 12 bytes a parameter of pinned memory,
which is never given back.
"""

import io

import numpy as np
import torch
from torch import Tensor


def as_own_storage(view: Tensor) -> Tensor:
    """Give a view on the host a storage of its own, copying it only if it has gaps.

    torch's writer copies every tensor that is a view of a larger storage.
    """
    return torch.from_numpy(np.ascontiguousarray(view.view(torch.uint8).numpy())).view(view.dtype)


def apply() -> None:
    from torch.distributed.checkpoint import WriteItem, filesystem
    from torch.distributed.checkpoint.storage import WriteResult

    write = filesystem._write_item

    def write_and_let_go(
        transforms: filesystem._StorageWriterTransforms,
        stream: io.IOBase,
        data: io.BytesIO | Tensor,
        item: WriteItem,
        key: str,
        form: filesystem.SerializationFormat,
    ) -> WriteResult:
        result = write(transforms, stream, data, item, key, form)
        if isinstance(data, Tensor) and form == filesystem.SerializationFormat.TORCH_SAVE:
            data.data = torch.empty(0, dtype=data.dtype)  # `data` is the writer's own, even where its memory is not
        return result

    filesystem._write_item = write_and_let_go  # type: ignore[assignment]
