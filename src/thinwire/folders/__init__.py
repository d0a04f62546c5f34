"""Output folders, in which thinwire replaces and removes only what it wrote."""

from thinwire.folders.folder import Folder, make_lock, require_folder

__all__ = ["Folder", "make_lock", "require_folder"]
