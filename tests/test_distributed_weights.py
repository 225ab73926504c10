"""The protocol of weights that a framework shards, and gathers for each pass."""

import dataclasses
import weakref

import pytest
import torch
import torch.distributed as dist

import moefuse
from judge import assert_equals_reference, assert_same_bits
from models import Model
from problems import exact_mlp, mlp_problem


class Shard(torch.nn.Parameter):
    """The upper half of a weight. The other rank's half is in `full`."""

    is_distributed_weight = True

    def _gather(self, event):
        self.log.append(event)
        weights = [matrix.clone() for matrix in self.full]
        self.gathered += [weakref.ref(weight.untyped_storage()) for weight in weights]
        return weights if len(weights) > 1 else weights[0]

    def materialize_group_for_forward(self):
        return self._gather("forward")

    def materialize_group_for_backward(self):
        return self._gather("backward")

    def finalize_group_grads(self, wgrads):
        self.log.append("finalize")
        assert isinstance(wgrads, list) == (len(self.group) > 1)
        self.reduced = torch.stack(wgrads) if isinstance(wgrads, list) else wgrads[None]
        for shard, wgrad in zip(self.group, self.reduced, strict=True):
            shard.main_grad += wgrad[: len(shard)]
        return "to be discarded"


def distribute(op):
    full = [weight.detach() for name, weight in op.named_parameters() if name.startswith("weight")]
    group = [Shard(matrix[: len(matrix) // 2].clone()) for matrix in full]
    for index, shard in enumerate(group):
        shard.main_grad = torch.zeros(shard.shape, device=shard.device)
        shard.grad_added_to_main_grad = False
        setattr(op, f"weight{index}", shard)
    leader = group[0]
    leader.full, leader.group, leader.log, leader.gathered = full, group, [], []
    return leader


@pytest.mark.parametrize("main_grad", [None, torch.float32], ids=["without flag", "with flag"])
@pytest.mark.parametrize("counts", [[70, 0, 130], [90], [0, 0]], ids=str)
def test_gathered_for_each_pass_and_never_kept(device, fused, counts, main_grad):
    problem = exact_mlp(device, counts=counts)
    model = Model(problem, fused=fused, main_grad=main_grad)
    leaders = {"w1": distribute(model.mlp[0]), "w2": distribute(model.mlp[2])}
    y = model.output()
    assert not any(storage() for leader in leaders.values() for storage in leader.gathered)
    y.backward(problem.dy)

    reduced = {name: leader.reduced for name, leader in leaders.items()}
    assert_equals_reference(problem, {"y": y.detach(), **model.other_gradients(), **reduced})
    assert type(y) is torch.Tensor
    for leader in leaders.values():
        assert leader.log == ["forward", "backward", "finalize"]
        assert leader.reduced.dtype == torch.float32
        for shard, gradient in zip(leader.group, leader.reduced, strict=True):
            assert torch.equal(shard.main_grad, gradient[: len(shard)])
            assert shard.grad_added_to_main_grad
            assert shard.grad.shape == shard.shape


@pytest.mark.parametrize("index", [0, 2])
def test_one_layer_alone_is_distributed(device, index):
    problem = exact_mlp(device)
    model = Model(problem)
    leader = distribute(model.mlp[index])
    assert model.mlp.fusion_report().fused
    model.step()
    local = torch.stack([weight.grad for weight in model.weights(model.mlp[2 - index])])
    w1, w2 = (leader.reduced, local) if index == 0 else (local, leader.reduced)
    assert_equals_reference(problem, {"w1": w1, "w2": w2})


@pytest.mark.parametrize(
    "recipe",
    [moefuse.FP8Block(), moefuse.MXFP8(), moefuse.NVFP4(stochastic_rounding=False)],
    ids=repr,
)
def test_under_a_recipe(device, fused, recipe):
    problem = mlp_problem(device, torch.bfloat16, [70, 0, 130], 160, 128).under(recipe)
    model = Model(problem, fused=fused)
    leaders = {"w1": distribute(model.mlp[0]), "w2": distribute(model.mlp[2])}
    with moefuse.autocast(problem.recipe):
        y = model.step()
    reduced = {name: leader.reduced.bfloat16() for name, leader in leaders.items()}
    assert_same_bits({"y": y, **reduced}, problem.run())
    with pytest.raises(ValueError, match="expected none with distributed weights"):
        model.mlp[0].quantize_weight()


def test_frozen_shards_are_gathered_but_not_reduced(device, fused):
    problem = exact_mlp(device)
    model = Model(problem, fused=fused)
    leader = distribute(model.mlp[0])
    model.requires_grad_(False).step()
    assert leader.log == ["forward", "backward"]
    assert_equals_reference(problem, {"x": model.inputs["x"].grad})


def test_float32_shards_under_autocast(device, dtype):
    problem = exact_mlp(device, dtype)
    model = Model(problem.in_float32())
    leader = distribute(model.mlp[0])
    with torch.autocast(device.type, dtype):
        y = model.output()
    y.backward(problem.dy)
    assert_equals_reference(problem, {"y": y.detach(), "w1": leader.reduced})


def test_compiled_code_runs_them_eagerly(device):
    problem = exact_mlp(device)
    model = Model(problem)
    leader = distribute(model.mlp[0])
    model.compile(backend="aot_eager")
    assert_equals_reference(problem, {"y": model.step(), "w1": leader.reduced})


def test_refusals_come_before_any_gathering(device):
    model = Model(exact_mlp(device), delay_wgrad_compute=True)
    leader = distribute(model.mlp[2])
    with pytest.raises(ValueError, match="delay_wgrad_compute: expected False with distributed"):
        model.output()

    model = Model(exact_mlp(device), main_grad=torch.float32)
    other = distribute(model.mlp[2])
    del model.mlp[2].weight1.main_grad
    with pytest.raises(ValueError, match=r"weight1\.main_grad: expected a tensor"):
        model.output()
    assert not leader.log + other.log


# ---- Across processes ----


class RowShard(torch.nn.Parameter):
    """This rank's rows of a weight. `group` has those of all its op's experts."""

    is_distributed_weight = True

    def materialize_group_for_forward(self):
        own = torch.stack([shard.detach() for shard in self.group])
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return list(torch.cat(parts, dim=1))

    materialize_group_for_backward = materialize_group_for_forward

    def finalize_group_grads(self, wgrads):
        by_row = torch.stack(wgrads, dim=1)
        own = by_row.new_empty(len(self), *by_row.shape[1:])
        dist.reduce_scatter_tensor(own, by_row)
        for shard, gradient in zip(self.group, own.unbind(1), strict=True):
            shard.main_grad += gradient


def step_on_shards(device, fused):
    """Each rank has every n-th row. The last of several has none, and still takes part."""
    rank, size = dist.get_rank(), dist.get_world_size()
    problem = exact_mlp(device, counts=[70, 0, 130])
    rows = (
        torch.arange(200)[rank :: size - 1 or 1]
        if rank < size - 1 or size == 1
        else torch.arange(0)
    )
    per_row = {name: problem.tensors[name][rows] for name in ("x", "probs", "bias_scale")}
    counts = [int((rows < 70).sum()), 0, int((rows >= 70).sum())]
    own = dataclasses.replace(problem.replace(**per_row), dy=problem.dy[rows], counts=counts)

    model = Model(own, fused=fused, main_grad=torch.float32)
    for op in model.linears:
        group = [
            RowShard(weight.detach().chunk(size)[rank].clone()) for weight in model.weights(op)
        ]
        for index, shard in enumerate(group):
            shard.group, shard.main_grad = group, torch.zeros(shard.shape, device=device)
            setattr(op, f"weight{index}", shard)
    for _ in range(2):
        y = model.step()

    expected = problem.expected(every_rounding=True)
    assert y.cpu().equal(expected["y"][rows].to(y.dtype))
    assert model.inputs["x"].grad.cpu().equal(2 * expected["x"][rows].to(y.dtype))
    for name, gradient in model.weight_gradients("main_grad").items():
        assert gradient.cpu().equal(2 * expected[name].chunk(size, dim=1)[rank].float()), name


@pytest.mark.parametrize("size", [1, 2, 4])
def test_real_shards_get_the_gradient_of_all_ranks_rows(on_ranks, device, fused, size):
    on_ranks(size, step_on_shards, device, fused)
