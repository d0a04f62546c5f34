"""Writes and reads safetensors files, which hold tensors and a header of texts."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: dict[str, str]) -> None:
    """Write a file, which others may read as far as the umask lets them."""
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
    save_file(separate, path, header)
    if path.stat().st_mode != permissions:
        path.chmod(permissions)


def sort_header(path: Path) -> None:
    """Put a file's header into one fixed order. safetensors writes its texts in a new order each time."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        text = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors and its header. The tensors may map the file, so clone those that are to outlive it."""
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
