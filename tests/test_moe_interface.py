"""The routed layer's errors, reports, and life under compilers and checkpointing."""

import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moefuse
from judge import assert_equals_reference, assert_same_bits
from recorder import Recorder
from routed_problems import exact_routed, routed_problem


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("expert_ids", lambda t: t.float(), TypeError, "expected int32 or int64, got float32"),
        ("expert_ids", lambda t: t.short(), TypeError, "expected int32 or int64, got torch.int16"),
        ("expert_ids", lambda t: t.tolist(), TypeError, "expected a tensor, got list"),
        ("expert_ids", lambda t: t[:, 0], ValueError, "expected shape [150, K], K values per"),
        ("expert_ids", lambda t: t[1:], ValueError, "expected shape [150, K]"),
        ("expert_ids", lambda t: t[:, :0], ValueError, "expected at least one slot for each token"),
        ("expert_ids", lambda t: t[:, :1].expand(-1, 2**24), ValueError, "expected at least one"),
        ("expert_ids", lambda t: t.to("meta"), ValueError, "expected device"),
        ("probs", lambda t: t[:, :2], ValueError, "expected shape [T, K] = [150, 3], got [150, 2]"),
        ("probs", lambda t: t.long(), TypeError, "expected a floating type, got int64"),
        ("b2", lambda t: t[1:], ValueError, "expected shape [E, H] = [5, 72], got [4, 72]"),
        ("w1", lambda t: t.half(), TypeError, "expected bfloat16, as x, got float16"),
    ],
)
def test_bad_input_is_named(device, name, change, error, message):
    arguments = exact_routed(device).arguments()
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        moefuse.moe(**{**arguments, name: change(arguments[name])})


@pytest.mark.parametrize("bad", [6, -2, 2**32 + 1])
def test_an_id_out_of_range_on_the_cpu(bad):
    problem = exact_routed("cpu")
    problem.expert_ids[149, 2] = bad
    message = f"expert_ids[149, 2]: expected 0 to 4, or -1 or 5 to skip the slot, got {bad}"
    with pytest.raises(ValueError, match=re.escape(message)):
        problem.forward()


@pytest.mark.large
@pytest.mark.parametrize(("tokens", "bad"), [(30, 3), (9000, 2**32)])
def test_an_id_out_of_range_on_the_gpu_ends_in_an_assertion(gpu, tokens, bad):
    program = f"""
import torch, moefuse
x = torch.ones({tokens}, 8, device="cuda", dtype=torch.bfloat16)
ids = torch.zeros({tokens}, 2, device="cuda", dtype=torch.long)
ids[29, 1] = {bad}
moefuse.moe(x, x.new_ones(2, 16, 8), x.new_ones(2, 8, 8), ids, None)
torch.cuda.synchronize()
"""
    child = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert (
        f"expert_ids[29, 1]: expected 0 to 1, or -1 or 2 to skip the slot, got {bad}"
        in child.stdout
    )
    assert "device-side assert" in child.stderr


@pytest.mark.parametrize("format", [None, "mxfp8"])
@pytest.mark.parametrize("tokens", [1, 400])
def test_it_tells_which_kernels_run(device, tokens, format):
    problem = routed_problem(device, torch.bfloat16, tokens, experts=12)
    if format is not None:
        weights = {name: moefuse.quantize(problem.tensors[name], format) for name in ("w1", "w2")}
        problem = problem.replace(**weights).under(moefuse.MXFP8())
    told = moefuse.describe_moe(**problem.arguments())
    if device.type == "cpu":
        assert told.startswith("blas")
        return
    own = moefuse.describe_device(device).kernels
    family = "sm80" if tokens == 1 and format is not None else own
    assert told.startswith(f"{family}, {'narrow' if tokens == 1 else 'whole'} tiles")
    with torch.profiler.profile(acc_events=True) as profiler:
        problem.forward()
        torch.cuda.synchronize()
    gemms = [event.name for event in profiler.events() if "gemm_kernel" in event.name]
    found = [(re.findall(r"sm\d\d", name)[0], "Narrow" in name) for name in gemms]
    assert found == [(family, tokens == 1)] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "quantized"])
def test_the_same_result_without_gradients(device, mode, quantized):
    problem = routed_problem(device, torch.bfloat16, 20)
    changes = {"x": problem.tensors["x"].clone().requires_grad_()}
    if quantized:
        problem = problem.under(moefuse.MXFP8())
        changes |= {name: moefuse.quantize(problem.tensors[name], "mxfp8") for name in ("w1", "w2")}
    expected = problem.forward(**changes)
    with mode():
        y = problem.forward(**changes)
    assert not y.requires_grad
    assert torch.equal(y, expected)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_forward_mode_derivatives_are_refused(device, has_gradients):
    problem = exact_routed(device)
    x = problem.tensors["x"]
    with torch.set_grad_enabled(has_gradients):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.vmap(lambda t: problem.forward(x=t))(x[None])
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
            problem.forward(x=forward_ad.make_dual(x, x))


@pytest.mark.parametrize("recipe", [None, moefuse.FP8Block()], ids=repr)
def test_one_graph_takes_new_token_counts(device, recipe):
    compiled = torch.compile(moefuse.moe, fullgraph=True, backend="aot_eager")
    for tokens in (150, 7, 333):
        problem = routed_problem(device, torch.bfloat16, tokens).under(recipe)

        def forward(problem=problem, **leaves):
            for tensor in (leaves["x"], leaves["probs"], problem.expert_ids):
                torch._dynamo.mark_dynamic(tensor, 0)
            return compiled(**problem.arguments(**leaves))

        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_bits(problem.run(forward), problem.run())


@pytest.mark.large
def test_inductor_with_work_around_the_layer(device):
    problem = exact_routed(device, transposed=True)

    @torch.compile(fullgraph=True)
    def forward(x, probs, **others):
        return problem.forward(x=4 * x / 4, probs=(2 * probs.T).T / 2, **others) * 1

    assert_equals_reference(problem, problem.run(forward))


def test_the_operator_passes_pytorchs_checks(device):
    problem = routed_problem(device, torch.bfloat16, 40, skipped=0)
    with Recorder() as recorder:
        problem.run()
    assert recorder.names == ["moe", "moe_backward"]
    operator, arguments = recorder.calls[0]
    torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing(device, kind):
    problem = exact_routed(device)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.moefuse.moe.default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    leaves = {name: t.detach().requires_grad_() for name, t in problem.tensors.items()}

    def forward(*tensors):
        return problem.forward(**dict(zip(leaves, tensors, strict=True)))

    with Recorder() as recorder:
        y = checkpoint(forward, *leaves.values(), **options)
        y.backward(problem.dy)
    assert recorder.names.count("moe") == (1 if kind == "selective" else 2)
    assert_equals_reference(problem, {"y": y.detach(), **{n: t.grad for n, t in leaves.items()}})


@pytest.mark.large
def test_no_copy_of_the_tokens_for_each_slot(gpu):
    """Only y and dx have such rows, one after the other."""
    problem = routed_problem(gpu, torch.bfloat16, 8192, 4, 8, 2048, 32)
    problem.run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    problem.run()
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 8 * problem.dy.nbytes
