"""moefuse.MoE across processes: expert groups, DDP, FSDP2, DTensors and checkpoints."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import moefuse
from judge import assert_rows_close, assert_same_bits
from routed_problems import routed_problem

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 32, 8, 3
TOKENS = {1: [120], 2: [83, 37], 4: [50, 0, 9, 61]}  # of each rank


class Model(nn.Module):
    """Two layers, so that each pass has several exchanges. Its loss is a sum over tokens."""

    def __init__(self, device, experts=EXPERTS, **options):
        super().__init__()
        torch.manual_seed(0)
        make = functools.partial(moefuse.MoE, HIDDEN, WIDTH, experts, TOP_K, device=device)
        self.layers = nn.ModuleList(make(**options) for _ in range(2))

    def forward(self, x):
        # Both layers route the same x, so that no last bit tips a token to another expert.
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            (first, _, imbalance), (second, _, _) = (m(x, return_router=True) for m in self.layers)
        y = first.float() + second.float()
        return y.clone(), imbalance, y.square().sum()


@functools.cache
def grid(device, replicas):
    shape = replicas, dist.get_world_size() // replicas
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "experts"))


@functools.cache
def everyone(device):
    return init_device_mesh(device.type, (dist.get_world_size(),))


def own_tokens(x):
    return x.split(TOKENS[dist.get_world_size()])[dist.get_rank()]


def draw_x(device):
    return torch.randn(120, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def as_on_this_rank(whole, like):
    """The part of a single process's tensor that `like` holds, by PyTorch's own account."""
    if not isinstance(like, DTensor):
        return whole
    part = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return part.to_local()


def assert_close(name, actual, wanted):
    assert actual.shape == wanted.shape, name
    tolerance = 1e-5 if actual.is_cpu else 1e-2
    assert_rows_close(name, actual.reshape(1, -1).float(), wanted.reshape(1, -1), tolerance)


def assert_follows_one_process(model, device, forward=None, finish=lambda: None, experts=EXPERTS):
    """Each rank's loss is as many times its own tokens' as there are ranks, for a mean to undo."""
    single, x = Model(device, experts), draw_x(device).requires_grad_()
    y, _, loss = single(x)
    loss.backward()
    own_x = own_tokens(x.detach()).requires_grad_()
    own_y, _, own_loss = (forward or model)(own_x)
    (own_loss * dist.get_world_size()).backward()
    finish()

    assert_close("y", own_y, own_tokens(y))
    assert_close("dx", own_x.grad / dist.get_world_size(), own_tokens(x.grad))
    shown = model.state_dict()
    for name, parameter in single.named_parameters():
        assert local(shown[name]).equal(as_on_this_rank(parameter, shown[name])), name
        gradient = local(model.get_parameter(name).grad)
        assert_close(name, gradient, as_on_this_rank(parameter.grad, shown[name]))


# ---- An expert group, with the other parameters averaged over all ranks ----


def with_ddp(device, replicas, form):
    mesh = grid(device, replicas)
    group = mesh["experts"] if form == "mesh" else mesh.get_group("experts")
    model = Model(device, expert_group=group)
    assert local(model.layers[0].w1).shape == (EXPERTS // group.size(), 2 * WIDTH, HIDDEN)
    assert isinstance(model.layers[0].w2, DTensor) == (form == "mesh")
    experts = moefuse.distributed.exclude_experts_from_ddp(model)

    def average():
        for weight in experts:
            dist.all_reduce(local(weight.grad), group=mesh.get_group("replicas"))
            weight.grad /= dist.get_world_size()

    assert_follows_one_process(model, device, DistributedDataParallel(model), average)
    routers = [layer.router.weight for layer in model.layers]
    torch.optim.AdamW([{"params": routers}, {"params": experts}], foreach=True).step()
    assert not local(experts[0]).equal(local(Model(device, expert_group=group).layers[0].w1))


@pytest.mark.parametrize("form", ["group", "mesh"])
@pytest.mark.parametrize(("size", "replicas"), [(1, 1), (2, 1), (4, 1), (4, 2)])
def test_with_ddp(on_ranks, device, size, replicas, form):
    on_ranks(size, with_ddp, device, replicas, form)


def shard(model, device, replicas):
    """As docs/distributed.md has it."""
    for layer in model.layers:
        fully_shard(layer.router, mesh=everyone(device))
        fully_shard(layer, mesh=grid(device, replicas)["replicas"])
    return fully_shard(model, mesh=everyone(device))


def sharded_model(device, replicas, form):
    if form == "no group":
        return fully_shard(Model(device), mesh=everyone(device))
    mesh = grid(device, replicas)
    group = mesh["experts"] if form == "mesh" else mesh.get_group("experts")
    model = shard(Model("meta", expert_group=group), device, replicas).to_empty(device=device)
    model.load_state_dict(
        {
            name: t if "router" not in name else distribute_tensor(t, everyone(device), [Shard(0)])
            for name, t in Model(device).state_dict().items()
        }
    )
    return model


def with_fsdp(device, replicas, form):
    model = sharded_model(device, replicas, form)

    def average():
        for layer in model.layers:
            for weight in (layer.w1, layer.w2):
                weight.grad /= grid(device, replicas)["experts"].size()

    assert_follows_one_process(model, device, finish=average)


@pytest.mark.parametrize("form", ["group", "mesh"])
@pytest.mark.parametrize(("size", "replicas"), [(1, 1), (2, 1), (4, 2)])
def test_with_fsdp(on_ranks, device, size, replicas, form):
    on_ranks(size, with_fsdp, device, replicas, form)


def fsdp_alone(device, experts, dimension):
    """Weights are freed after the forward pass, and gathered anew for the backward pass."""
    model = Model(device, experts)
    for module in (*model.layers, model):
        fully_shard(module, mesh=everyone(device), shard_placement_fn=lambda _: Shard(dimension))
    assert_follows_one_process(model, device, experts=experts)


@pytest.mark.parametrize(("experts", "dimension"), [(8, 0), (3, 0), (3, 1)])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_fsdp_alone(on_ranks, device, size, experts, dimension):
    on_ranks(size, fsdp_alone, device, experts, dimension)


def in_mixed_precision(device):
    torch.manual_seed(0)
    layer, x = moefuse.MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, device=device), draw_x(device).bfloat16()
    single = copy.deepcopy(layer).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(layer, mesh=everyone(device), mp_policy=policy)
    for module in (layer, single):
        module(x).float().square().sum().backward()
    for name, parameter in layer.named_parameters():
        expected = as_on_this_rank(single.get_parameter(name).grad.float(), parameter)
        assert parameter.grad.to_local().equal(expected), name


def test_fsdp_in_mixed_precision(on_ranks, device):
    on_ranks(2, in_mixed_precision, device)


def draw_after_sharding(device, form):
    model = sharded_model(device, 2, form)
    single = Model(device)
    for layer in (single.layers[0], model.layers[0]):
        torch.manual_seed(5)
        layer.reset_parameters()
    for name in ("layers.0.w1", "layers.0.w2"):
        shown = model.state_dict()[name]
        assert shown.to_local().equal(as_on_this_rank(single.get_parameter(name), shown))


@pytest.mark.parametrize("form", ["group", "mesh", "no group"])
def test_one_seed_gives_one_model_however_it_is_sharded(on_ranks, device, form):
    on_ranks(4, draw_after_sharding, device, form)


def balance(device):
    x, world = draw_x(device), dist.group.WORLD
    single, model = Model(device), Model(device, expert_group=world, balance_group=world)
    losses = single(x)[1], model(own_tokens(x))[1] / world.size()
    wanted, own = (
        torch.cat([loss[None], torch.autograd.grad(loss, m.layers[0].router.weight)[0].flatten()])
        for loss, m in zip(losses, (single, model), strict=True)
    )
    dist.all_reduce(own := own.detach())
    assert_close("loss", own[:1], wanted[:1])
    assert_close("gradient", own[1:], wanted[1:])
    assert Model(device, expert_group=world)(own_tokens(x))[1] == single(own_tokens(x))[1]


def test_the_balance_loss_is_this_ranks_or_a_groups(on_ranks, device):
    on_ranks(4, balance, device)


def overflow(device):
    x, world = own_tokens(draw_x(device)), dist.group.WORLD
    roomy = Model(device, expert_group=world, capacity=83)
    assert roomy(x)[0].equal(Model(device, expert_group=world)(x)[0])
    assert roomy.layers[0].dropped_slots == 0

    layer = Model(device, expert_group=world, capacity=83, slot_capacity=100).layers[0]
    report = layer.dropped_slots
    assert layer.state_dict().keys() == {"w1", "w2", "router.weight"}
    with torch.autocast(device.type, torch.bfloat16):
        layer(x)
        assert report == 120 * TOP_K - 2 * 100
        with torch.inference_mode():
            layer(x, torch.arange(len(x), device=device) < 5)
        assert report == 0
        layer(x)
        layer.capacity = layer.slot_capacity = None  # the step again, with all the room it needs
        layer(x)
    assert report == 0


def test_overflow_is_reported_in_place(on_ranks, device):
    on_ranks(2, overflow, device)


def replay_layer():
    options = {"capacity": 120, "slot_capacity": 200, "dtype": torch.bfloat16}
    layer = Model("cuda", expert_group=dist.group.WORLD, **options).layers[0]
    x, mask = draw_x("cuda").bfloat16(), torch.ones(120, dtype=torch.bool, device="cuda")
    layer(x, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, mask)
    for tokens, dropped in ((100, 100), (30, 0)):
        mask[tokens:] = False
        graph.replay()
        assert layer.dropped_slots == dropped
        assert y.equal(layer(x, mask))


def test_a_graph_of_the_layer_reports_overflow(on_ranks, gpu):
    on_ranks(1, replay_layer)


def copy_and_compile(device):
    model, x = Model(device, expert_group=dist.group.WORLD), own_tokens(draw_x(device))
    twin = copy.deepcopy(model)
    twin.compile(backend="aot_eager")
    for each in (model, twin):
        each(x)[2].backward()
    assert_same_bits(*({n: p.grad for n, p in each.named_parameters()} for each in (model, twin)))


def test_copies_and_compiled_models(on_ranks, device):
    on_ranks(2, copy_and_compile, device)


# ---- Checkpoints ----


def train_and_save(device, folder, form):
    model = sharded_model(device, 1, form)
    optimizer = torch.optim.AdamW(model.parameters())
    (model(own_tokens(draw_x(device)))[2] * dist.get_world_size()).backward()
    optimizer.step()
    state, moments = get_state_dict(model, optimizer)
    dcp.save({"model": state, "optimizer": moments}, checkpoint_id=folder)
    tensors = {**state, **{f"{name} moment": moments["state"][name]["exp_avg"] for name in state}}
    return {name: tensor.to_local().cpu() for name, tensor in tensors.items()}


def load(device, folder, saved, replicas, form):
    model = sharded_model(device, replicas, form)
    optimizer = torch.optim.AdamW(model.parameters())
    state, moments = get_state_dict(model, optimizer)
    dcp.load({"model": state, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state, optim_state_dict=moments)
    for name, parameter in model.named_parameters():
        for key, tensor in (
            (name, parameter),
            (f"{name} moment", optimizer.state[parameter]["exp_avg"]),
        ):
            assert tensor.to_local().equal(as_on_this_rank(saved[key].to(device), tensor)), key


@pytest.mark.parametrize("form", ["mesh", "no group"])
def test_saved_on_two_ranks_and_loaded_on_one_or_four(on_ranks, device, tmp_path, form):
    first, second = on_ranks(2, train_and_save, device, tmp_path, form)
    saved = {name: torch.cat([first[name], second[name]]) for name in first}
    single = Model(device)
    assert not single.layers[1].w2.cpu().equal(saved["layers.1.w2"])
    dcp.load({"model": single.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    assert_same_bits({name: t.cpu() for name, t in single.state_dict().items()}, saved)
    for size, replicas, other_form in (
        (1, 1, "mesh"),
        (4, 1, "mesh"),
        (4, 2, "mesh"),
        (4, 1, "no group"),
    ):
        on_ranks(size, load, device, tmp_path, saved, replicas, other_form)


def save_plain_slices(device, folder):
    dcp.save(Model(device, expert_group=dist.group.WORLD).state_dict(), checkpoint_id=folder)


def load_plain_slices(device, folder, replicas):
    group = grid(device, replicas).get_group("experts")
    model = (
        Model(device, expert_group=group) if replicas == 1 else sharded_model(device, 2, "group")
    )
    expected = {name: local(p).detach().clone() for name, p in model.named_parameters()}
    state = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    model.load_state_dict(state)
    assert not local(model.layers[0].w1).any()
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state)
    assert_same_bits({name: local(p) for name, p in model.named_parameters()}, expected)


def test_a_process_groups_slices_are_saved_as_one_tensor(on_ranks, device, tmp_path):
    on_ranks(2, save_plain_slices, device, tmp_path)
    expected = Model(device).state_dict()
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_same_bits(state, expected)
    for size, replicas in ((1, 1), (4, 1), (4, 2)):
        on_ranks(size, load_plain_slices, device, tmp_path, replicas)


def load_whole_or_own(device):
    layer = Model(device, expert_group=dist.group.WORLD).layers[0]
    whole = Model(device).layers[1].state_dict()
    own = {**whole, **{name: whole[name].chunk(2)[dist.get_rank()] for name in ("w1", "w2")}}
    for state in (whole, own):
        layer.reset_parameters()
        layer.load_state_dict(state)
        assert_same_bits(dict(layer.named_parameters()), own)
    with pytest.raises(RuntimeError, match="size mismatch for w1"):
        layer.load_state_dict({**whole, "w1": whole["w1"][:6]})


def test_all_experts_or_this_ranks_can_be_loaded(on_ranks, device):
    on_ranks(2, load_whole_or_own, device)


# ---- DTensors as arguments ----


def pass_dtensors(device):
    mesh, problem = everyone(device), routed_problem(device, torch.bfloat16, 40, 4, 2, 64, 32)
    for placement in (Replicate(), Shard(0)):
        weights = {
            name: distribute_tensor(problem.tensors[name], mesh, [placement], src_data_rank=None)
            for name in ("w1", "w2", "b1", "b2")
        }
        own = problem.replace(expert_ids=problem.expert_ids % 2)
        expected = own.replace(**{name: w.to_local() for name, w in weights.items()}).run()
        for name, result in own.replace(**weights).run().items():
            assert local(result).equal(expected[name]), name
            assert name not in weights or result.placements == (placement,)

    def split(name, dimension):
        tensor = problem.tensors[name]
        return {name: distribute_tensor(tensor, mesh, [Shard(dimension)], src_data_rank=None)}

    with pytest.raises(ValueError, match="w1: expected a DTensor of whole experts"):
        problem.forward(**split("w1", 1))
    with pytest.raises(TypeError, match="x: expected this rank's own tokens, got a DTensor"):
        problem.forward(**split("x", 0))


def test_a_dtensor_stands_for_its_own_experts(on_ranks, device):
    on_ranks(2, pass_dtensors, device)


# ---- Errors ----


def misuse():
    cpu, world, rank = torch.device("cpu"), dist.group.WORLD, dist.get_rank()
    x = own_tokens(draw_x(cpu))
    with pytest.raises(
        ValueError, match="expected a multiple of the 2 ranks of expert_group, got 7"
    ):
        Model(cpu, 7, expert_group=world)
    with pytest.raises(ValueError, match="expert_group: expected a mesh of one dimension, got 2"):
        Model(cpu, expert_group=grid(cpu, 1))
    with pytest.raises(ValueError, match=r"num_experts: .* got 4 on rank 0 and 8 on rank 1"):
        Model(cpu, [4, 8][rank], expert_group=world)(x)

    model = Model(cpu, expert_group=world)
    for bad, message in ((x[:, :32], "x: expected shape"), (x.half(), "dtype"), (None, "a tensor")):
        with pytest.raises(Exception, match=[message, "rank 0 of the expert group refused"][rank]):
            model.layers[0]([bad, x][rank])
    with pytest.raises(ValueError, match="exclude_experts_from_ddp"):
        DistributedDataParallel(model)(x)
    with pytest.raises(ValueError, match="w1: expected to be sharded over ranks with the same"):
        fully_shard(Model(cpu, expert_group=world), mesh=everyone(cpu))

    layer = Model(cpu).layers[0]
    layer.w2 = nn.Parameter(distribute_tensor(layer.w2.detach(), everyone(cpu), [Shard(0)]))
    with pytest.raises(ValueError, match="w2: expected all experts, as there is no expert_group"):
        layer(x)

    layer = Model(cpu, expert_group=world).layers[0]  # and the ranks are still in step
    before = layer.w1.clone()
    moefuse.distributed.exclude_experts_from_ddp(layer)
    DistributedDataParallel(layer)(x).sum().backward()
    assert layer.w1.equal(before)
    return layer.w1.grad


def test_misuse_is_named_on_every_rank(on_ranks):
    first, second = on_ranks(2, misuse)
    assert not first.equal(second)


def test_a_capacity_needs_a_group():
    with pytest.raises(ValueError, match="expert_group: expected one, as there is a capacity"):
        moefuse.MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, capacity=10)
