import os
from functools import partial

import hypothesis
import pytest
import torch

import moefuse
import routes
from ranks import World

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

HAS_GPU = torch.cuda.is_available() and moefuse.describe_device("cuda").kernels is not None
IS_HOPPER = HAS_GPU and moefuse.describe_device("cuda").kernels == "sm90"
GPUS = [
    pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a supported GPU")),
    pytest.param("cuda-portable", marks=pytest.mark.skipif(not IS_HOPPER, reason="needs Hopper")),
]


@pytest.fixture(scope="session", params=["cpu", *GPUS])
def device(request):
    return torch.device(request.param.removesuffix("-portable"))


@pytest.fixture(scope="session", params=GPUS)
def gpu(request):
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def portable(request):
    """On Hopper every GPU test runs twice, the second time on the kernels of all other GPUs."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    forced = "cuda-portable" in (parameters.get("device"), parameters.get("gpu"))
    with moefuse.force_portable_kernels(forced):
        yield forced


@pytest.fixture(scope="module")
def worlds():
    """They end with the module, so that no framework's global state meets another's."""
    started = {}
    yield started
    for world in started.values():
        world.stop()


@pytest.fixture
def on_ranks(worlds, portable):
    """`on_ranks(size, function, ...)` gives each rank's result. Tensors may be on the GPU: one rank
    then uses NCCL, and several use Gloo."""

    def run(size, function, *arguments, **keywords):
        backend = "cpu:gloo,cuda:nccl" if HAS_GPU and size == 1 else "gloo"
        world = worlds.setdefault(size, World(size, backend))
        return world.run(portable, partial(function, *arguments, **keywords))

    return run


@pytest.fixture(scope="session", params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session", params=routes.ROUTES)
def route(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fused(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["packed", "discrete"])
def packed(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def poisoned_memory():
    """Fresh memory often reads as zero, which hides unwritten results. In this mode PyTorch fills
    every new result with NaN, and every workspace with 0xFF."""
    torch.use_deterministic_algorithms(True, warn_only=True)
