"""A real `hearth store` on loopback. No process outlives its test."""

import os
from collections.abc import Iterator

import pytest

from tests.pool import Pool


@pytest.fixture(scope="session", autouse=True)
def own_environment() -> Iterator[None]:
    """Keeps the developer's Hearth settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("HEARTH_")]:
            patch.delenv(name)
        yield


@pytest.fixture
def pool() -> Iterator[Pool]:
    with Pool() as started:
        yield started
