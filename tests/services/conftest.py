"""Tests against real servers, which `tests/services/install` puts under .services. `make test-services` runs them."""

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "services":
            item.add_marker(pytest.mark.services)
