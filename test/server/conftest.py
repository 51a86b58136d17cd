import json

import pytest
from support.server import RESPONSE_TEMPLATE, TEMPLATE, save_small_model, serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The model is in `model`, beside the files that the options name."""
    root = tmp_path_factory.mktemp("served")
    (root / "chat.jinja").write_text(TEMPLATE)
    (root / "response.json").write_text(json.dumps(RESPONSE_TEMPLATE))
    save_small_model(root / "model")
    return root


@pytest.fixture(scope="session")
def options(folder):
    return folder / "model", "--chat-template", folder / "chat.jinja", "--response-template", folder / "response.json"


@pytest.fixture(scope="session")
def server(options):
    """On one rank, with the default guards."""
    with serving(*options, "--threads", 1, "--max-queue", 40) as started:
        yield started
