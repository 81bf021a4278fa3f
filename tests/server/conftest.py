import pytest

from tests.server.servers import run_server
from transformer import Translator


@pytest.fixture(scope="module")
def client(demo_run):
    with run_server([demo_run]) as client:
        yield client


@pytest.fixture(scope="session")
def default_translator(demo_run):
    return Translator.load(demo_run, device="cpu")
