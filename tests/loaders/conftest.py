import functools

import pytest
from judge import families


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The folder of a family's model, which is generated once."""

    @functools.cache
    def generated(model_type, experts):
        folder = tmp_path_factory.mktemp(model_type)
        families.generate(model_type, experts, folder)
        return folder

    return generated
