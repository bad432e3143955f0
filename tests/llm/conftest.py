import pytest

import tensorweld as tw
from support.decoders import write_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model(folder):
    return tw.llm.load(folder)
