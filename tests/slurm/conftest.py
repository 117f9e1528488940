import pytest
from lab import Lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start()
        yield lab
