import pytest

from minigpt.engine.engine import Engine


@pytest.fixture(scope="package")
def engine():
    engine = Engine(["shakespeare"], worker_count=2)
    yield engine
    engine.close()
