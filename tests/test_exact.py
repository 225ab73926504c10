"""Equality on exact data, through every kernel: each type, weight layout, gate layout and edge."""

import pytest
import torch

import moefuse
from judge import assert_equals_reference
from problems import Exact, exact_mlp, linear_problem, mlp_problem, polynomial_glu

layouts = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
gate_layouts = pytest.mark.parametrize(
    ("width", "interleave"),
    [(128, None), (8, None), (32, None), (200, None), (328, None), (136, 1), (24, 8), (160, 16),
     (96, 32), (192, 64), (72, 24), (192, 96), (256, 128)],
)  # fmt: skip

# Shorter than a pipeline stage, half a tile, odd and even numbers of tiles, and none.
COUNTS = [1, 0, 127, 129, 44, 64, 300, 0]


@layouts
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(64, 256), (8, 8), (72, 136), (328, 120), (192, 584), (520, 2312)]
)
def test_linear(device, dtype, transposed, inputs, outputs):
    assert_equals_reference(
        linear_problem(
            device, dtype, COUNTS, inputs, outputs, spare=3, transposed=transposed, data=Exact
        )
    )


@layouts
@gate_layouts
def test_mlp(device, dtype, transposed, width, interleave):
    activation = polynomial_glu(interleave)
    assert_equals_reference(
        mlp_problem(
            device,
            dtype,
            COUNTS,
            136,
            width,
            activation=activation,
            spare=3,
            transposed=transposed,
            data=Exact,
        )
    )


@gate_layouts
def test_a_deep_mlp(device, dtype, width, interleave):
    """On Hopper, TMA stores its z. At this depth, dprobs would have more bits than FP32."""
    options = {"activation": polynomial_glu(interleave), "spare": 3, "data": Exact}
    problem = mlp_problem(device, dtype, COUNTS, 2056, width, **options)
    assert_equals_reference(problem.replace(probs=None))


@pytest.mark.parametrize("width", [8, 200])
def test_a_deep_mlp_without_a_gate(device, width):
    options = {"activation": moefuse.ReLU2(), "spare": 3, "data": Exact}
    problem = mlp_problem(device, torch.bfloat16, COUNTS, 2056, width, **options)
    assert_equals_reference(problem.replace(probs=None))


@layouts
@pytest.mark.parametrize("width", [8, 32, 64, 200, 328])
def test_every_route(device, dtype, transposed, route, width):
    """Gate and up then meet within a box, at its edge, and within a later one."""
    options = {"spare": 3, "transposed": transposed, "data": Exact}
    mlp = mlp_problem(device, dtype, COUNTS, 136, width, activation=polynomial_glu(), **options)
    assert_equals_reference(mlp.by(route))
    assert_equals_reference(linear_problem(device, dtype, COUNTS, width, 136, **options).by(route))


@pytest.mark.parametrize("route", ["packed", "ops unfused"])
@pytest.mark.parametrize("interleave", [1, 8, 32])
def test_interleaved_gates_fused_and_alone(device, dtype, route, interleave):
    activation = polynomial_glu(interleave)
    assert_equals_reference(
        mlp_problem(device, dtype, COUNTS, 72, 544, activation=activation, data=Exact).by(route)
    )


@layouts
@pytest.mark.parametrize("route", ["packed", "ops unfused"])
@pytest.mark.parametrize("width", [8, 64, 136, 584])
def test_an_activation_without_a_gate(device, dtype, transposed, route, width):
    options = {"activation": moefuse.ReLU2(), "spare": 3, "transposed": transposed, "data": Exact}
    assert_equals_reference(mlp_problem(device, dtype, COUNTS, 8, width, **options).by(route))


@pytest.mark.parametrize(
    ("hidden", "route"), [(64, "packed"), (320, "packed"), (64, "gate-up lists")]
)
def test_many_more_tiles_than_the_gpu_has_blocks(device, hidden, route):
    counts = [(37 * expert) % 211 for expert in range(300)]
    assert_equals_reference(
        mlp_problem(
            device, torch.bfloat16, counts, hidden, 264, activation=polynomial_glu(), data=Exact
        ).by(route)
    )


@pytest.mark.parametrize(("route", "transposed"), [("packed", True), ("gate-up lists", False)])
@pytest.mark.parametrize(
    ("most_rows", "hidden", "width"),
    [(40, 1416, 24), (140, 2056, 24), (600, 24, 104)],
    ids=["wide", "wider", "long"],
)
def test_many_deep_tiles(device, transposed, route, most_rows, hidden, width):
    """On Hopper, two warps load such tiles in turn: FC1's if wide, and dw's and dx's if long."""
    counts = [0 if expert % 7 == 3 else (37 * expert) % most_rows for expert in range(280)]
    problem = exact_mlp(device, torch.bfloat16, counts, hidden, width, transposed=transposed)
    # At this depth, dprobs would have more bits than FP32.
    assert_equals_reference(problem.replace(probs=None).by(route))


@pytest.mark.parametrize("rows", [3, 33], ids=["narrow", "whole"])
@pytest.mark.parametrize("experts", [64, 65])
def test_tables_within_the_kernels_arguments_and_beyond(device, experts, rows):
    assert_equals_reference(exact_mlp(device, counts=[rows] * experts).by("gate-up lists"))


@pytest.mark.parametrize("rows", [1, 33], ids=["narrow", "whole"])
def test_the_most_experts(device, rows):
    counts = [expert % 3 * rows for expert in range(4096)]
    problem = linear_problem(device, torch.bfloat16, counts, 8, 16, data=Exact)
    assert_equals_reference(problem)
    assert torch.equal(problem.forward(counts=counts), problem.forward())
    assert torch.equal(problem.by("discrete").forward(), problem.forward())


def test_every_finite_value_is_read_and_rounded_as_pytorch_does(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()].view(1, -1).to(device)
    # Scales that keep a value, that end in ties, that overflow, and that reach the subnormals.
    scales = torch.tensor([1.0, 1.5, 1.25, 0.7, 3.0, 2.0**-3, 2.0**-9], device=device)
    x, w = values.new_zeros(len(scales), 8), values.new_zeros(1, values.shape[1], 8)
    y = moefuse.grouped_linear(x, w, [len(scales)], values, bias_scale=scales)
    assert torch.equal(y, (scales[:, None] * values.float()).to(dtype))
