"""What a Sequential fuses, and that its report tells what it does."""

import pytest
import torch

import moefuse
from judge import assert_equals_reference
from models import Model
from moefuse import ops
from problems import exact_mlp
from recorder import Recorder

FUSED = ["grouped_mlp"]
UNFUSED = ["grouped_linear", "scaled_activation", "grouped_linear"]


def operators_of(mlp, *inputs):
    with Recorder() as recorder:
        mlp(*inputs)
    return recorder.names


class Setting:
    """A fusible MLP and its inputs, to be spoiled."""

    def __init__(self, device):
        self.like = {"device": device, "dtype": torch.bfloat16}
        self.mlp = ops.Sequential(self.linear(16, 48), ops.ScaledSwiGLU(), self.linear(24, 16))
        counts = torch.tensor([10, 20], device=device)
        self.inputs = [torch.ones(30, 16, **self.like), counts, torch.ones(30, **self.like), counts]

    def linear(self, inputs, outputs, kind=ops.GroupedLinear, groups=2, **options):
        return kind(groups, inputs, outputs, **{**self.like, **options})


class Doubling(ops.GroupedLinear):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


def other_groups(s):
    s.mlp[2], s.inputs[3] = s.linear(24, 16, groups=1), [30]


def scaled_first_bias(s):
    s.mlp[0] = s.linear(16, 48, scale_bias=True)
    s.inputs.insert(2, s.inputs[2])


OBSTACLES = {
    "ops 0 and 2 have 2 and 1 groups": other_groups,
    "op 0 has scale_bias": scaled_first_bias,
    "takes 16 features but gives 32": lambda s: s.mlp.__setitem__(2, s.linear(24, 32)),
    "op 2 has a forward() of its own": lambda s: s.mlp.__setitem__(2, s.linear(24, 16, Doubling)),
    "different dtypes": lambda s: s.mlp[2].half(),
    "op 1 has hooks": lambda s: s.mlp[1].register_forward_hook(lambda *_: None),
    "op 2 has hooks": lambda s: s.mlp[2].register_forward_pre_hook(lambda *_: None),
    "same split_sizes": lambda s: s.inputs.__setitem__(3, s.inputs[1].flip(0)),
}


def test_a_plain_mlp_is_fused(device):
    s = Setting(device)
    machine, report = moefuse.describe_device(device), s.mlp.fusion_report()
    assert report.fused
    assert report.stages == (ops.Stage(("0", "1", "2"), True, machine.kernels, machine.reason),)
    assert operators_of(s.mlp, *s.inputs) == FUSED
    for same in ([s.inputs[1], s.inputs[1].detach()], [[10, 20], [10, 20]]):
        s.inputs[1::2] = same
        assert operators_of(s.mlp, *s.inputs) == FUSED


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_fuse_runs_op_by_op_and_says_why(device, reason):
    s = Setting(device)
    s.mlp(*s.inputs)
    OBSTACLES[reason](s)
    report = s.mlp.fusion_report(*s.inputs)
    assert not report.fused
    assert [stage.keys for stage in report.stages] == [("0",), ("1",), ("2",)]
    assert all(stage.kernels and reason in stage.reason for stage in report.stages)
    assert operators_of(s.mlp, *s.inputs) == UNFUSED


def test_mlps_among_other_modules(device):
    s = Setting(device)
    modules = [s.linear(16, 16), *s.mlp, torch.nn.Tanh(), *Setting(device).mlp]
    chain = ops.Sequential({f"m{index}": module for index, module in enumerate(modules)})
    x, *extras = s.inputs
    inputs = x, extras[0], *extras, *extras
    assert operators_of(chain, *inputs) == ["grouped_linear", *FUSED, *FUSED]
    stages = chain.fusion_report().stages
    assert [(stage.keys[0], stage.fused) for stage in stages] == [
        ("m0", False), ("m1", True), ("m4", False), ("m5", True)
    ]  # fmt: skip
    assert "Tanh is no moefuse op" in str(stages[2])
    assert torch.equal(
        chain(*inputs), chain[5:](s.mlp(chain[0](x, extras[0]), *extras).tanh(), *extras)
    )


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight * self.calls


def test_a_parametrization_advances_once_a_call(device):
    s = Setting(device)
    y, counting = s.mlp(*s.inputs), Counting()
    torch.nn.utils.parametrize.register_parametrization(s.mlp[2], "weight0", counting)
    counting.calls = 0
    assert torch.equal(s.mlp(*s.inputs), y)
    assert operators_of(s.mlp, *s.inputs) == FUSED
    assert counting.calls == 2


def test_built_by_appending(device):
    s, mlp = Setting(device), ops.Sequential()
    for op in s.mlp:
        mlp.append(op)
    assert operators_of(mlp, *s.inputs) == FUSED
    assert operators_of(mlp[:1] + mlp[1:], *s.inputs) == FUSED


def test_mismatched_widths_are_named(device):
    s = Setting(device)
    s.mlp[1] = ops.ScaledSReLU()
    with pytest.raises(ValueError, match=r"ops 0 and 2: expected out_features .* got 48 and 24"):
        s.mlp(*s.inputs)


def test_recomputation_needs_fusion(device):
    s = Setting(device)
    s.mlp[1] = ops.ScaledSwiGLU(activation_recompute_in_mlp=True)
    assert operators_of(s.mlp, *s.inputs) == FUSED
    other_groups(s)
    with pytest.raises(ValueError, match="activation_recompute_in_mlp: expected False"):
        s.mlp(*s.inputs)


def test_the_report_knows_the_build_and_the_device():
    mlp = Setting("meta").mlp
    assert mlp.fusion_report(device="cpu").fused
    for device in ("cuda:100", "meta"):
        (stage,) = mlp.fusion_report(device=device).stages
        assert stage == ops.Stage(stage.keys, False, None, moefuse.describe_device(device).reason)


def test_the_report_gives_the_librarys_refusal(device):
    s = Setting(device)
    s.mlp[1] = ops.ScaledSwiGLU(16)
    with pytest.raises(ValueError, match="divides F = 24, got 16") as refusal:
        s.mlp(*s.inputs)
    assert s.mlp.fusion_report().stages == (
        ops.Stage(("0", "1", "2"), False, None, str(refusal.value)),
    )


def test_float32_on_a_gpu_needs_autocast(gpu):
    mlp = Setting(gpu).mlp.float()
    assert "bfloat16 or float16 on a GPU" in str(mlp.fusion_report())
    with torch.autocast("cuda", torch.bfloat16):
        assert mlp.fusion_report().fused


def test_hooks_that_change_values_take_effect(device):
    problem = exact_mlp(device)
    model = Model(problem)
    model.mlp[1].register_forward_hook(lambda op, inputs, h: 2 * h)
    assert_equals_reference(
        problem.replace(probs=2 * problem.tensors["probs"]), {"y": model.step()}
    )


def test_frozen_weights_cost_no_product_and_no_buffer(device, fused, packed):
    problem = exact_mlp(device)
    model = Model(problem, fused=fused, packed=packed, main_grad=torch.float32)
    model.requires_grad_(False)
    y, shapes = model.output(), []

    class Results(Recorder):
        def __torch_dispatch__(self, *arguments):
            results = super().__torch_dispatch__(*arguments)
            shapes.extend(result.shape for result in torch.utils._pytree.tree_leaves(results))
            return results

    with Results() as recorder:
        y.backward(problem.dy)
    assert "weight_gradient" not in recorder.names
    assert {shape[0] for shape in shapes} == {200}
