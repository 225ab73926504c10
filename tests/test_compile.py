"""torch.compile, operator checks, and checkpointing."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moefuse
from judge import assert_equals_reference, assert_same_bits
from models import Model
from problems import exact_mlp, linear_problem, mlp_problem, results_of
from recorder import Recorder

MODES = {
    "autograd": {},
    "main_grad": {"main_grad": torch.float32},
    "delayed": {"delay_wgrad_compute": True},
}
modes = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def no_recompiles():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def gradients_of(model, mode):
    model.backward_dw()
    attribute = "main_grad" if mode == "main_grad" else "grad"
    return {**model.other_gradients(), **model.weight_gradients(attribute)}


@pytest.mark.parametrize("route", ["packed", "discrete", "gate-up"])
@pytest.mark.parametrize("activation", [None, moefuse.GeGLU(), moefuse.ClampedGeGLU()], ids=repr)
def test_the_functions_take_new_row_counts(no_recompiles, device, route, activation):
    make = linear_problem if activation is None else partial(mlp_problem, activation=activation)
    for counts in ([70, 0, 130], [3, 2, 0], [1, 500, 7]):
        problem = make(device, torch.bfloat16, counts, 72, 40).by(route)
        leaves = {name: t.detach().requires_grad_() for name, t in problem.tensors.items()}
        for name in {"x", "probs", "bias_scale"} & leaves.keys():
            torch._dynamo.mark_dynamic(leaves[name], 0)
        forward = torch.compile(problem.forward, fullgraph=True, backend="aot_eager")
        y = forward(torch.tensor(counts, device=device), **leaves)
        assert_same_bits(results_of(y, leaves, problem.dy), problem.run())


@modes
def test_layers_and_row_counts_share_one_graph(no_recompiles, device, fused, packed, mode):
    for counts in ([70, 0, 130], [5, 2, 0], [1, 500, 7]):
        problem = exact_mlp(device, counts=counts)
        model = Model(problem, fused=fused, packed=packed, **MODES[mode])
        model.compile(fullgraph=True, dynamic=True, backend="aot_eager")
        assert_equals_reference(problem, {"y": model.step(), **gradients_of(model, mode)})


@pytest.mark.large
@modes
def test_inductor_with_work_around_the_layer(device, mode):
    """It reuses buffers, and drops calls whose results nobody needs."""
    problem = exact_mlp(device, spare=8)
    model = Model(problem, **MODES[mode])

    def two_layers(x, counts, probs, bias_scale):
        return -model(-x.view(2, 104, -1), counts, probs.view(2, 104), bias_scale).flatten(0, 1)

    y = torch.compile(two_layers, fullgraph=True)(counts=model.counts, **model.inputs)
    y.backward(problem.dy)
    negated = problem.replace(x=-problem.tensors["x"], dy=-problem.dy)
    results = gradients_of(model, mode)
    assert_equals_reference(negated, {**results, "y": -y.detach(), "x": -results["x"]})


@modes
def test_two_identical_calls_both_count(device, fused, mode):
    """The compiler merges identical calls, which is wrong for those that add to a buffer."""
    problem = exact_mlp(device)
    eager, compiled = (Model(problem, fused=fused, **MODES[mode]) for _ in range(2))

    def twice(model):
        return model.output() + model.output()

    twice(eager).backward(problem.dy)
    torch.compile(twice, fullgraph=True, backend="aot_eager")(compiled).backward(problem.dy)
    eager.backward_dw()
    compiled.backward_dw()
    assert_same_bits(gradients_of(compiled, mode), gradients_of(eager, mode))


@modes
def test_weights_that_alone_need_a_gradient(device, fused, mode):
    """Under main_grad, autograd then expects nothing of the compiled backward pass."""
    problem = exact_mlp(device).replace(b1=None, b2=None, bias_scale=None)
    model = Model(problem, fused=fused, **MODES[mode])
    model.inputs = {name: tensor.detach() for name, tensor in model.inputs.items()}
    model.compile(fullgraph=True, backend="aot_eager")
    model.step()
    gradients = gradients_of(model, mode)
    assert_equals_reference(problem, {name: gradients[name] for name in ("w1", "w2")})


@pytest.mark.parametrize("zeroed", [False, True])
def test_compiled_main_grad_keeps_its_protocol(device, zeroed):
    problem = exact_mlp(device)
    model, seen = Model(problem, main_grad=torch.float32), []
    model.inputs["bias_scale"] = model.inputs["probs"]
    for weight in model.weights():
        weight.zero_out_wgrad = zeroed
        weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad_added_to_main_grad))
    model.compile(fullgraph=True, backend="aot_eager")
    for overwrite in (False, True):
        for weight in model.weights():
            weight.grad_added_to_main_grad, weight.overwrite_main_grad = False, overwrite
        model.step()
        assert_equals_reference(problem, model.weight_gradients("main_grad"))
    assert seen == [True] * 12
    assert not zeroed or not any(weight.grad.any() for weight in model.weights())


def test_compiled_autocast_and_no_rows(device, packed):
    for counts in ([70, 0, 130], [0, 0, 0]):
        problem = exact_mlp(device, counts=counts)
        wide = problem.in_float32()
        model = Model(wide, packed=packed)
        model.compile(fullgraph=True, backend="aot_eager")
        with torch.autocast(device.type, torch.bfloat16):
            y = model.output()
        y.backward(problem.dy)
        gradients = {name: dw.bfloat16() for name, dw in model.weight_gradients().items()}
        assert_equals_reference(problem, {"y": y.detach(), **gradients})


@pytest.mark.parametrize("route", ["packed", "gate-up lists", "ops unfused", "ops main_grad"])
def test_opcheck_on_every_call_of_a_step(device, route):
    problem = mlp_problem(device, torch.bfloat16, [7, 0, 13], 16, 8, spare=2, transposed=True)
    with Recorder() as recorder:
        problem.by(route).run()
    assert len(recorder.calls) >= 2
    for operator, arguments in recorder.calls:
        is_forward = not operator.name().endswith(("_backward", "weight_gradient"))

        def leaf(tensor, is_forward=is_forward):
            return tensor.detach().clone().requires_grad_(is_forward and tensor.is_floating_point())

        results = torch.library.opcheck(operator, tree_map_only(torch.Tensor, leaf, arguments))
        assert set(results.values()) == {"SUCCESS"}


@modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, fused, mode, reentrant):
    problem = exact_mlp(device)
    model = Model(problem, fused=fused, **MODES[mode])
    x, *scales = model.inputs.values()
    y = checkpoint(model, x, model.counts, *scales, use_reentrant=reentrant)
    y.backward(problem.dy)
    assert_equals_reference(problem, {"y": y.detach(), **gradients_of(model, mode)})


@modes
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("saved", [False, True], ids=["recomputed", "saved"])
def test_selective_checkpointing(device, mode, saved, compiled, monkeypatch):
    problem = exact_mlp(device)
    model = Model(problem, **MODES[mode])
    kept = [torch.ops.moefuse.grouped_mlp.default] if saved else []
    contexts = partial(create_selective_checkpoint_contexts, kept)

    def forward(x, counts, *scales):
        return checkpoint(model, x, counts, *scales, use_reentrant=False, context_fn=contexts)

    library, passes = moefuse._library.library, []
    entry = library.moefuse_mlp_forward
    monkeypatch.setattr(library, "moefuse_mlp_forward", lambda *a: passes.append(1) or entry(*a))
    if compiled:
        forward = torch.compile(forward, fullgraph=True, backend="aot_eager")
    x, *scales = model.inputs.values()
    y = forward(x, model.counts, *scales)
    y.backward(problem.dy)
    assert len(passes) == (1 if saved else 2)
    assert_equals_reference(problem, {"y": y.detach(), **gradients_of(model, mode)})


@pytest.mark.large
@pytest.mark.parametrize("mode", ["autograd", "main_grad"])
def test_the_compilers_own_cuda_graphs(gpu, mode):
    problem = exact_mlp(gpu, counts=[256] * 4)
    model = Model(problem, **MODES[mode])
    model.compile(fullgraph=True, mode="reduce-overhead")
    for counts in ([256] * 4, [0, 1024, 0, 0], [1, 0, 127, 300], [5] * 4):
        model.counts.copy_(torch.tensor(counts))
        for leaf in (*model.parameters(), *model.inputs.values()):
            leaf.grad, leaf.overwrite_main_grad = None, True
        results = {"y": model.step(), **gradients_of(model, mode)}
        assert_equals_reference(problem.with_counts(counts), results)


def test_graphed_callables_follow_changed_counts(gpu, packed):
    problem = exact_mlp(gpu, counts=[256] * 4)
    model = Model(problem, packed=packed)
    x, *scales = model.inputs.values()
    samples = [
        t.detach().clone().requires_grad_(t.requires_grad) for t in (x, model.counts, *scales)
    ]
    graphed = torch.cuda.make_graphed_callables(model, tuple(samples))
    for counts in ([0, 1024, 0, 0], [1, 0, 127, 300], [0] * 4):
        for leaf in (*model.parameters(), x, *scales):
            leaf.grad = None
        y = graphed(x, torch.tensor(counts, device=gpu), *scales)
        y.backward(problem.dy)
        results = {"y": y.detach(), **gradients_of(model, "autograd")}
        assert_equals_reference(problem.with_counts(counts), results)
