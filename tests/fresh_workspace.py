"""A pytest plugin for tests that use the workspace's module-level functions."""

import pytest

from minifw import workspace


@pytest.fixture
def ws():
    """An empty workspace, which is the current one during the test."""
    with workspace.WorkspaceGuard(fresh := workspace.Workspace()):
        yield fresh
