"""Tensors in a file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file, which others may read as far as the umask lets them."""
    separate = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    # safetensors makes its file for the owner alone, so an empty one shows which permissions a new file gets here.
    path.unlink(missing_ok=True)
    path.touch()
    permissions = path.stat().st_mode
    save_file(separate, path, metadata)
    if path.stat().st_mode != permissions:
        path.chmod(permissions)
