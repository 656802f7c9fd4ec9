from contextlib import closing

import pytest

from evalsinks import Redactor
from evalsinks.state import state_folder
from evalsinks_service.registry.database import Registry
from evalsinks_service.settings import ServiceConfig
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def db(isolated_environment):
    """The registry that the `cli` fixture uses too."""
    with closing(Registry(state_folder(), ServiceConfig(), Redactor())) as registry:
        yield registry
