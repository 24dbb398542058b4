"""Named blobs and running nets."""

from minifw.workspace.workspace import Workspace

__all__ = ["Workspace"]
