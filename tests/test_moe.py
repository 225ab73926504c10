"""The routed layer's results."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moefuse
import routes
from judge import TOLERANCES, assert_equals_reference, assert_rows_close, assert_same_bits
from routed_problems import draw_ids, exact_routed, routed_problem

ACTIVATIONS = [
    moefuse.SwiGLU(),
    moefuse.SwiGLU(interleave=32),
    moefuse.ClampedGeGLU(interleave=1),
    moefuse.GeGLU(),
    moefuse.ReLU2(),
]
RECIPES = [
    moefuse.FP8Block(),
    moefuse.FP8Block(power_of_two=False),
    moefuse.MXFP8(),
    moefuse.NVFP4(),
]
FORMATS = {
    "fp8_128x128": moefuse.FP8Block(),
    "mxfp8": moefuse.MXFP8(),
    "nvfp4_16x16": moefuse.NVFP4(),
}
few_and_many = pytest.mark.parametrize("tokens", [29, 333], ids=["few", "many"])
layouts = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])


def assert_close_to_reference(problem):
    results, expected = problem.run(), problem.expected()
    for name, result in results.items():
        like = problem.tensors.get(name, problem.dy)
        assert (result.shape, result.dtype, result.device) == (like.shape, like.dtype, like.device)
        pairs = [(result.cpu().double(), expected[name])]
        if result.ndim == 3:
            pairs = zip(*pairs[0], strict=True)
        least_scale = problem.dy.shape[1] ** 0.5 if name == "probs" else 0.0
        for actual, wanted in pairs:
            assert_rows_close(name, actual, wanted, TOLERANCES[problem.dy.dtype], least_scale)


@few_and_many
@layouts
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation(device, dtype, activation, transposed, tokens):
    assert_close_to_reference(
        routed_problem(device, dtype, tokens, activation=activation, transposed=transposed)
    )


@layouts
def test_float32_on_the_cpu(transposed):
    assert_close_to_reference(routed_problem("cpu", torch.float32, 700, transposed=transposed))


@layouts
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "width"),
    [
        (1, 1, 1, 8, 8),
        (1, 16, 8, 72, 40),
        (20, 3, 3, 264, 136),
        (64, 40, 5, 136, 72),
        (130, 1, 1, 64, 64),
        (200, 3, 2, 72, 40),
        (300, 4, 9, 328, 24),
        (513, 7, 2, 520, 136),
    ],
)
def test_exact(device, dtype, transposed, tokens, experts, top_k, hidden, width):
    problem = exact_routed(
        device, dtype, tokens, experts, top_k, hidden=hidden, width=width, transposed=transposed
    )
    assert_equals_reference(problem)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 400), st.integers(1, 40), st.integers(1, 5)),
    vectors=st.tuples(st.integers(1, 45), st.integers(1, 25)),
    skipped=st.sampled_from([0.0, 0.1, 0.9]),
    transposed=st.booleans(),
    interleave=st.sampled_from([None, 1, 8]),
)
def test_any_shape(device, shape, vectors, skipped, transposed, interleave):
    options = {"skipped": skipped, "transposed": transposed, "interleave": interleave}
    hidden, width = (8 * count for count in vectors)
    assert_equals_reference(
        exact_routed(device, torch.bfloat16, *shape, hidden=hidden, width=width, **options)
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(1025, 33, 2), (2049, 5, 1), (700, 500, 7), (300, 4096, 3), (20_000, 130, 8)],
)
def test_the_sort_is_stable_across_chunks(device, tokens, experts, top_k):
    """A weight gradient's last bits follow the order of its rows."""
    problem = routed_problem(device, torch.bfloat16, tokens, experts, top_k, 16, 8)
    assert_same_bits(problem.run(), problem.run(problem.by_grouped_layer))


@few_and_many
@layouts
@pytest.mark.parametrize("recipe", [None, *RECIPES], ids=repr)
def test_the_bits_of_the_grouped_layer(device, dtype, recipe, transposed, tokens):
    problem = routed_problem(device, dtype, tokens, 5, 3, 288, 96, transposed=transposed)
    problem = problem.under(recipe)
    assert_same_bits(problem.run(), problem.run(problem.by_grouped_layer))


def test_many_deep_tiles(device):
    """On Hopper, two warps gather for such tiles in turn."""
    problem = routed_problem(device, torch.bfloat16, 1500, 280, 3, 1416, 24)
    assert_same_bits(problem.run(), problem.run(problem.by_grouped_layer))


@few_and_many
@pytest.mark.parametrize("gate_up", [False, True], ids=["joined", "gate-up"])
@pytest.mark.parametrize("experts", [5, 70])
def test_discrete_weights(device, experts, gate_up, tokens):
    problem = exact_routed(device, torch.bfloat16, tokens * experts // 5, experts)

    def forward(w1, w2, **others):
        parts = [routes.scattered(part) for part in w1.chunk(2 if gate_up else 1, dim=1)]
        w1 = moefuse.GateUp(*parts) if gate_up else parts[0]
        return problem.forward(w1=w1, w2=routes.scattered(w2), **others)

    assert_equals_reference(problem, problem.run(forward))


@few_and_many
@pytest.mark.parametrize("format", FORMATS)
def test_quantized_weights(device, dtype, format, tokens):
    problem = routed_problem(device, dtype, tokens, 5, 3, 288, 96).under(FORMATS[format])

    def on_quantized(forward):
        def quantizing(w1, w2, **others):
            w1, w2 = moefuse.quantize(w1, format), moefuse.quantize(w2, format)
            return forward(w1=w1, w2=w2, **others)

        return problem.run(quantizing)

    results = on_quantized(problem.forward)
    assert_same_bits(results, on_quantized(problem.by_grouped_layer))
    assert_same_bits({"y": results["y"]}, problem.run())


@pytest.mark.parametrize("format", [None, "fp8_128x128", "mxfp8"])
@pytest.mark.parametrize(
    "activation", [moefuse.SwiGLU(), moefuse.ClampedGeGLU(interleave=1)], ids=repr
)
def test_a_token_keeps_its_bits_in_any_batch(device, dtype, activation, format):
    """NVFP4 cannot, as its scales come from all of an expert's rows."""
    problem = routed_problem(device, dtype, 400, 8, 2, 1056, 288, activation=activation)
    if format is not None:
        weights = {name: moefuse.quantize(problem.tensors[name], format) for name in ("w1", "w2")}
        problem = problem.replace(**weights).under(FORMATS[format])
    whole = problem.run(wanted=["x", "probs"])
    for tokens in (slice(7, 8), slice(100, 164), slice(5, 300)):
        part = problem.take_tokens(tokens).run(wanted=["x", "probs"])
        assert_same_bits(part, {name: result[tokens] for name, result in whole.items()})


@few_and_many
@pytest.mark.parametrize("recipe", [None, *RECIPES[::2], RECIPES[-1]], ids=repr)
def test_what_is_skipped_is_never_read(device, recipe, tokens):
    problem = routed_problem(device, torch.bfloat16, tokens, skipped=0.6).under(recipe)
    skipped = (problem.expert_ids < 0) | (problem.expert_ids == problem.experts)
    unused = skipped.all(dim=1, keepdim=True)
    idle = torch.arange(problem.experts, device=device).view(-1, 1, 1) == 1
    assert unused.any()
    masks = {"x": unused, "probs": skipped, "w1": idle, "w2": idle, "b1": idle[:, 0]}
    results = problem.replace(
        dy=problem.dy.masked_fill(unused, torch.nan),
        **{name: problem.tensors[name].masked_fill(m, torch.nan) for name, m in masks.items()},
    ).run()
    assert_same_bits(results, problem.run())
    for name, mask in {**masks, "y": unused}.items():
        assert not results[name].masked_select(mask).any(), name


@pytest.mark.parametrize("recipe", [None, *RECIPES[::2], RECIPES[-1]], ids=repr)
@pytest.mark.parametrize(("tokens", "skipped"), [(0, 0.0), (100, 1.0)], ids=["empty", "skipped"])
def test_no_live_slot_gives_zeros(device, recipe, tokens, skipped):
    problem = routed_problem(device, torch.bfloat16, tokens, skipped=skipped).under(recipe)
    for name, result in problem.run().items():
        assert result.shape == problem.tensors.get(name, problem.dy).shape
        assert not result.any(), name


@pytest.mark.parametrize("recipe", [None, RECIPES[0], RECIPES[2]], ids=repr)
def test_a_nan_shows_in_its_own_token_only(device, recipe):
    problem = routed_problem(device, torch.bfloat16, skipped=0).under(recipe)
    problem.tensors["x"][17, 3] = torch.nan
    results = problem.run()
    for name in ("y", "x", "probs"):
        assert results[name].isnan().any(dim=1).nonzero().flatten().tolist() == [17], name
    spoilt = results["w1"].isnan().flatten(1).any(dim=1).nonzero().flatten()
    assert spoilt.tolist() == problem.expert_ids[17].unique().tolist()


@pytest.mark.parametrize("recipe", [None, RECIPES[0], RECIPES[2]], ids=repr)
@pytest.mark.parametrize("name", ["x", "w1", "w2", "probs", "b1", "b2"])
def test_each_gradient_on_its_own(device, name, recipe):
    problem = routed_problem(device, torch.bfloat16).under(recipe)
    assert_same_bits(problem.run(wanted=[name]), problem.run())


@pytest.mark.parametrize("absent", [["b1", "b2"], ["probs"], ["probs", "b2"]], ids=str)
def test_optional_arguments(device, absent):
    assert_equals_reference(exact_routed(device).replace(**dict.fromkeys(absent)))


@pytest.mark.parametrize("probs_type", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("ids_type", [torch.int32, torch.int64], ids=str)
def test_slots_of_any_type_and_strides(device, probs_type, ids_type):
    problem = exact_routed(device)
    wide_ids = problem.expert_ids.to(ids_type).repeat_interleave(2, dim=1)
    awkward = problem.replace(
        expert_ids=wide_ids[:, 1::2], probs=problem.tensors["probs"].to(probs_type).T.contiguous().T
    )
    assert_equals_reference(awkward)


def test_awkward_tokens_and_gradients(device):
    problem = exact_routed(device)
    x, expected = problem.tensors["x"], problem.run()
    for same in (x.repeat(1, 2)[:, 72:], x.T.contiguous().T, x.repeat(1, 2)[:, 1:73].copy_(x)):
        assert_same_bits(problem.replace(x=same).run(), expected)
    assert_equals_reference(problem.replace(dy=problem.dy[:1, :1].expand_as(x)))


@pytest.mark.parametrize("slots_shape", [(10, 15, 3), (150, 3)])
def test_leading_dimensions(device, slots_shape):
    problem = exact_routed(device)
    shaped = problem.replace(
        x=problem.tensors["x"].view(10, 15, -1),
        dy=problem.dy.view(10, 15, -1),
        probs=problem.tensors["probs"].view(slots_shape),
        expert_ids=problem.expert_ids.view(slots_shape),
    )
    results = shaped.run()
    assert (results["y"].shape, results["probs"].shape) == ((10, 15, 72), slots_shape)
    assert_same_bits({n: results[n].view_as(r) for n, r in problem.run().items()}, problem.run())


def test_float32_parameters_under_autocast(device):
    problem = exact_routed(device)
    with torch.autocast(device.type, torch.bfloat16):
        results = problem.replace(**{n: t.float() for n, t in problem.tensors.items()}).run()
    assert (results["y"].dtype, results["w1"].dtype) == (torch.bfloat16, torch.float32)
    assert_same_bits({n: results[n].to(r.dtype) for n, r in problem.run().items()}, problem.run())


@pytest.mark.parametrize("recipe", [None, RECIPES[0], RECIPES[2]], ids=repr)
@pytest.mark.parametrize(
    ("trained", "kept"),
    [(["x", "w1", "w2"], [(450, 256), (150, 256)]), (["x"], [(450, 256)]), (["b2"], [(0, 256)])],
    ids=["all", "frozen", "b2"],
)
def test_only_x_and_z_are_kept(device, recipe, trained, kept):
    problem = routed_problem(device, torch.bfloat16).under(recipe)
    leaves = {name: problem.tensors[name].detach().requires_grad_() for name in trained}
    y = problem.forward(**leaves)
    saved = [t for t in y.grad_fn.saved_tensors if t is not None]
    others = [problem.expert_ids, *(t for name, t in problem.tensors.items() if name != "x")]
    addresses = {tensor.data_ptr() for tensor in others}
    assert [tuple(t.shape) for t in saved if t.data_ptr() not in addresses] == kept


@pytest.mark.large
def test_repeats_give_the_same_bits(gpu):
    problem = routed_problem(gpu, torch.bfloat16, 3000, 9, 4, 1032, 264)
    expected = problem.run()
    assert_same_bits(expected, problem.run(problem.by_grouped_layer))
    for _ in range(200):
        results = problem.run()
        assert all(results[name].equal(expected[name]) for name in expected)


@few_and_many
@pytest.mark.parametrize("recipe", [None, RECIPES[0], RECIPES[2]], ids=repr)
def test_a_graph_follows_changed_ids(gpu, recipe, tokens):
    """Capture also fails on any host synchronisation."""
    problem = routed_problem(gpu, torch.bfloat16, 3 * tokens, 15).under(recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = problem.run()
    for seed, skipped in enumerate([0.0, 0.7, 1.0, 0.1]):
        problem.expert_ids.copy_(draw_ids(3 * tokens, 15, 3, skipped, seed))
        graph.replay()
        assert_same_bits(captured, problem.run())


@pytest.mark.large
@pytest.mark.parametrize("recipe", [None, RECIPES[0], RECIPES[2]], ids=repr)
@pytest.mark.parametrize(("tokens", "stride"), [(256, 2**23), (300, 2**23 + 8)], ids=["to", "past"])
def test_token_offsets_near_32_bits(gpu, recipe, tokens, stride):
    problem = routed_problem(gpu, torch.bfloat16, tokens).under(recipe)
    spread = torch.empty(tokens, stride, device=gpu, dtype=torch.bfloat16)
    x, dy = spread[:, :256].copy_(problem.tensors["x"]), spread[:, 256:512].copy_(problem.dy)
    assert_same_bits(problem.replace(x=x, dy=dy).run(), problem.run())
    del spread, x, dy
    torch.cuda.empty_cache()
