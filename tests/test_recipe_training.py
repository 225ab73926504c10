"""What trainers rely on, under a recipe: autocast, the ops' options, and compiling."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moefuse
from judge import assert_same_bits
from models import Model
from moefuse import MXFP8, NVFP4, FP8Block
from problems import linear_problem, mlp_problem, results_of

RECIPE = FP8Block()
recipes = pytest.mark.parametrize(
    "recipe", [RECIPE, MXFP8(), NVFP4(stochastic_rounding=False)], ids=["fp8", "mxfp8", "nvfp4"]
)


@pytest.fixture
def problem(device):
    return mlp_problem(device, torch.bfloat16, [70, 0, 130], 160, 128, spare=3)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_autocast_nests_and_ends(problem):
    def is_under(recipe):
        y = moefuse.grouped_mlp(**problem.tensors, counts=problem.counts)
        return torch.equal(y, expected[recipe])

    expected = {
        recipe: moefuse.grouped_mlp(**problem.tensors, counts=problem.counts, recipe=recipe)
        for recipe in (None, RECIPE, FP8Block(False))
    }
    with moefuse.autocast(recipe=RECIPE):
        assert [is_under(recipe) for recipe in expected] == [False, True, False]
        with moefuse.autocast(RECIPE, enabled=False):
            assert is_under(None)
        with pytest.raises(KeyError), moefuse.autocast(None):
            raise KeyError
        assert is_under(RECIPE)
        given = moefuse.grouped_mlp(
            **problem.tensors, counts=problem.counts, recipe=FP8Block(False)
        )
        assert torch.equal(given, expected[FP8Block(False)])
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(is_under, None).result()
    assert is_under(None)


@recipes
def test_float32_parameters_under_torch_autocast(problem, device, route, recipe):
    problem = problem.by(route).under(recipe)
    with torch.autocast(device.type, torch.bfloat16):
        results = problem.in_float32().run()
    expected = problem.run()
    assert_same_bits({name: t.to(expected[name].dtype) for name, t in results.items()}, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["around", "within"])
def test_a_checkpoint_reruns_each_layer_under_its_own_recipe(problem, reentrant, inside):
    def layers(x):
        x = problem.forward(x=x)
        return problem.under(FP8Block(False) if inside else None).forward(x=x)

    def gradient(run):
        x = problem.tensors["x"].clone().requires_grad_()
        with moefuse.autocast(RECIPE):
            y = run(x)
        with moefuse.autocast(None):
            y = y + 1
        y.backward(problem.dy)
        return x.grad

    rerun = gradient(lambda x: checkpoint(layers, x, use_reentrant=reentrant))
    assert torch.equal(rerun, gradient(layers))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inner", [RECIPE, None])
def test_a_backward_pass_within_autocast_reruns_as_the_forward_pass_ran(problem, reentrant, inner):
    x = problem.tensors["x"].clone().requires_grad_()
    with moefuse.autocast(RECIPE):
        with moefuse.autocast(inner) if inner is None else nullcontext():
            y = checkpoint(lambda x: problem.forward(x=x), x, use_reentrant=reentrant)
        y.backward(problem.dy)
    assert torch.equal(x.grad, problem.under(inner).run()["x"])


@recipes
def test_x_is_kept_quantized_and_only_for_the_weights(problem, recipe):
    def kept(*trained):
        leaves = {name: problem.tensors[name].clone().requires_grad_() for name in trained}
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            problem.under(recipe).forward(**leaves)
        assert not any(tensor.shape == problem.dy.shape for tensor in saved)
        return sum(tensor.nbytes for tensor in saved if tensor.dtype == torch.uint8)

    amax_bytes = 0 if recipe == RECIPE else 3 * 4
    assert kept("x", "w2") == amax_bytes
    assert kept("w1") == 4 * 2 * (9216 if isinstance(recipe, NVFP4) else 16896) + amax_bytes


@pytest.mark.parametrize("main_grad", [None, torch.bfloat16], ids=["grad", "main_grad"])
@pytest.mark.parametrize("delayed", [False, True], ids=["at once", "delayed"])
@pytest.mark.parametrize("quantized", [False, True], ids=["every call", "quantized once"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@recipes
def test_the_options_of_the_ops(
    problem, fused, packed, main_grad, delayed, quantized, compiled, recipe
):
    options = {"fused": fused, "packed": packed, "main_grad": main_grad}
    model = Model(problem, **options, delay_wgrad_compute=delayed)
    keywords = {
        op: {"quantized_weight": op.quantize_weight(recipe)} for op in model.linears if quantized
    }
    if compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    with moefuse.autocast(recipe):
        y = model.output(op_kwargs=keywords)
    y.backward(problem.dy)
    model.backward_dw()
    gradients = model.weight_gradients("grad" if main_grad is None else "main_grad")
    results = {"y": y.detach(), **gradients, **model.other_gradients()}
    assert_same_bits(results, problem.by("packed" if fused else "ops unfused").under(recipe).run())


@recipes
def test_a_quantized_weight_is_what_is_read(device, recipe):
    problem = linear_problem(device, torch.bfloat16, [70, 130]).under(recipe)
    model = Model(problem)
    quantized = model.mlp[0].quantize_weight(recipe)
    for weight in model.weights():
        weight.data.fill_(torch.nan)
    with moefuse.autocast(recipe):
        y = model.step(op_kwargs={0: {"quantized_weight": quantized}})
    assert_same_bits({"y": y, **model.weight_gradients(), **model.other_gradients()}, problem.run())
    with pytest.raises(TypeError, match="as there is no recipe"):
        model.output(op_kwargs={0: {"quantized_weight": quantized}})


@recipes
def test_the_callers_buffers(problem, fused, recipe):
    model = Model(problem, fused=fused)
    output, grad_input = torch.empty_like(problem.dy), torch.empty_like(problem.dy)
    first, second = model.linears
    with moefuse.autocast(recipe):
        model.step(op_kwargs={first: {"grad_input": grad_input}, second: {"output": output}})
    assert_same_bits({"y": output, "x": grad_input}, problem.under(recipe).run())


@pytest.mark.large
@pytest.mark.parametrize("quantized", [False, True], ids=["every call", "quantized in the graph"])
@recipes
def test_one_compiled_graph_serves_any_rows_and_follows_autocast(problem, quantized, recipe):
    def layer(counts, w1, **tensors):
        if quantized and recipe == MXFP8():
            copies = (moefuse.quantize(w1, "mxfp8", columnwise=way) for way in (False, True))
            w1 = moefuse.WeightCopies(*copies)
        elif quantized:
            w1 = moefuse.quantize(w1, "fp8_128x128" if recipe == RECIPE else "nvfp4_16x16")
        return moefuse.grouped_mlp(**tensors, w1=w1, counts=counts)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)

    def run(batch):
        leaves = {name: t.clone().requires_grad_() for name, t in batch.tensors.items()}
        with moefuse.autocast(batch.recipe):
            y = compiled(torch.tensor(batch.counts, device=batch.dy.device), **leaves)
        assert_same_bits(results_of(y, leaves, batch.dy.clone()), batch.run())

    run(problem.under(recipe))
    with torch.compiler.set_stance("fail_on_recompile"):
        run(problem.take_rows(slice(150), [1, 129, 20]).under(recipe))
    if not quantized:
        run(problem)


@recipes
def test_autocast_within_a_compiled_function(problem, recipe):
    def layer(x):
        with moefuse.autocast(recipe):
            return moefuse.grouped_mlp(**{**problem.tensors, "x": x}, counts=problem.counts)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(problem.tensors["x"]), problem.under(recipe).forward())


def test_compiled_code_is_not_rerun_without_its_recipe(problem):
    model = Model(problem)
    model.compile(backend="aot_eager")
    with moefuse.autocast(RECIPE):
        x, *others = model.inputs.values()
        y = checkpoint(model, x, model.counts, *others, use_reentrant=True)
    y.backward(problem.dy)
    assert_same_bits(model.other_gradients(), problem.under(RECIPE).run())


def test_the_report_names_the_recipe_or_its_refusal(problem, device):
    narrow = Model(mlp_problem(device, torch.bfloat16, [8], 64, 72))
    with moefuse.autocast(RECIPE):
        report, refused = Model(problem).mlp.fusion_report(), narrow.mlp.fusion_report()
    assert report.fused
    assert "FP8Block(power_of_two=True)" in str(report)
    assert "multiple of 32" in refused.stages[0].reason
    assert narrow.mlp.fusion_report().fused


@pytest.mark.parametrize(
    ("width", "words"),
    [(128, None), (192, "gradient is a pass of its own"), (96, "are passes of their own")],
)
def test_the_report_tells_of_quantizing_that_is_not_fused(device, width, words):
    mlp = Model(mlp_problem(device, torch.bfloat16, [8], 64, width)).mlp
    plain = mlp.fusion_report().stages[0].reason
    with moefuse.autocast(RECIPE):
        (stage,) = mlp.fusion_report().stages
    assert stage.fused
    assert plain == moefuse.describe_device(device).reason
    if moefuse.describe_device(device).kernels == "sm80":
        words = "the portable kernels quantize nothing"
    assert stage.reason == plain if words is None else words in stage.reason


def test_operands_of_mixed_formats(device):
    x, dw = (torch.ones(*shape, device=device).bfloat16() for shape in ((8, 32), (1, 32, 32)))
    blocks, counts = x.new_zeros(1, 1, 16896, dtype=torch.uint8), torch.tensor([8])
    with pytest.raises(TypeError, match="dy: expected FP8 blocks, as x, got bfloat16"):
        torch.ops.moefuse.weight_gradient(blocks, x, counts, 0, [dw], False)
    with pytest.raises(TypeError, match="dy: expected a matrix, as x, got FP8 blocks"):
        torch.ops.moefuse.weight_gradient(x, blocks, counts, 0, [dw], False)
