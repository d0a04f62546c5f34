"""Loads a user's own function or class, named as `FILE.py:NAME`."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from thinwire.errors import InputError, unknown

_modules: dict[Path, ModuleType] = {}


def is_plugin(name: str) -> bool:
    return ".py:" in name


def load_plugin(name: str, folder: Path = Path()) -> Any:
    """Return the object that `FILE.py:NAME` names. A relative file is looked for in `folder`."""
    file, _, attribute = name.rpartition(":")
    module = _import_file((folder / file).resolve())
    if not hasattr(module, attribute):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise unknown(f"name in {file}:", attribute, public_names)
    return getattr(module, attribute)


def loaded_files() -> list[Path]:
    """Return the files that have been imported so far."""
    return list(_modules)


def load_files(paths: Iterable[Path]) -> None:
    """Import another process's `loaded_files`."""
    for path in paths:
        _import_file(path)


def _import_file(path: Path) -> ModuleType:
    """Import a file once, under a name of its own, as files in two folders may both be called `model.py`."""
    if path in _modules:
        return _modules[path]
    name = "thinwire_plugin_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} does not exist. Paths are relative to the experiment file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    sys.path.append(str(path.parent))  # so that the file can import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} could not be imported: {type(error).__name__}: {error}") from error
    _modules[path] = module
    return module
