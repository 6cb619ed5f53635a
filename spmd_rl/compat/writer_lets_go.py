"""torch's checkpoint writer keeps the host's copy of every tensor until it has written the last.

Only its safetensors format needs that. For a GPU's optimizer the copies are 12 bytes a parameter of pinned memory,
which is never given back.
"""

from typing import Any

import torch
from torch import Tensor


def uncopied(view: Tensor) -> Tensor:
    """The same memory as a storage of its own, since the writer would first copy a view that lies on the host."""
    return torch.from_numpy(view.numpy()) if view.is_cpu else view


def apply() -> None:
    from torch.distributed.checkpoint import filesystem

    write = filesystem._write_item

    def write_and_let_go(transforms: Any, stream: Any, data: Any, item: Any, key: str, form: Any) -> Any:
        result = write(transforms, stream, data, item, key, form)
        if isinstance(data, Tensor) and form == filesystem.SerializationFormat.TORCH_SAVE:
            data.data = torch.empty(0, dtype=data.dtype)  # `data` is the writer's own, even where its memory is not
        return result

    filesystem._write_item = write_and_let_go  # type: ignore[assignment]
