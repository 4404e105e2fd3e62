from dataclasses import replace

import pytest
import torch
from hypothesis import settings

from devkit import samples
from devkit.graph import Models, call_function, create_node
from devkit.server import start_server

pytest_plugins = ["simulated_device"]
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def server():
    """On the CPU, where results repeat exactly. tests/gpu starts its own."""
    with start_server(["--cpu"]) as server:
        yield server


@pytest.fixture(scope="session")
def starter():
    """The trained model with the real VAE."""
    return Models.from_checkpoint()


@pytest.fixture(scope="session")
def tiny_vae_models(starter):
    """The trained model with a tiny random VAE, for tests that ignore image quality."""
    return replace(starter, vae=call_function("devkit.random_models:create_vae", name="sd1"))


@pytest.fixture(scope="session")
def upload_image(server):
    return server.upload_image


@pytest.fixture(scope="session")
def pair(upload_image):
    return [
        upload_image(image) for image in samples.create_pair("rain and grade", "astronaut", 64, 64)
    ]


@pytest.fixture(scope="session")
def reload_condition(server):
    """Saves and loads a condition, so that ComfyUI's cache need not hold it between tests."""

    def save_and_load(condition):
        (saved,) = server.run_nodes(
            create_node("VDCSaveCondition", condition=condition, filename_prefix="reloaded")
        )
        return create_node("VDCLoadCondition", condition_name=saved["text"][0])

    return save_and_load


@pytest.fixture(scope="session")
def steering(tiny_vae_models, pair, reload_condition):
    """A condition with no finish."""
    return reload_condition(tiny_vae_models.learn_edit(*pair, iterations=4, finish=False))


@pytest.fixture(scope="session")
def grade(upload_image, reload_condition):
    """A colour edit, learned with no model."""
    images = map(upload_image, samples.create_pair("grade", "astronaut", 128, 128))
    return reload_condition(Models().learn_edit(*images))
