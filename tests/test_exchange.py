"""moefuse.distributed.moe on one, two and four ranks, beside moefuse.moe on all their tokens."""

import collections
import itertools
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moefuse
from judge import TOLERANCES, assert_rows_close, assert_same_bits
from routed_problems import draw_ids, routed_problem

EXPERTS, TOP_K = 8, 3
OF_TOKENS = ("y", "x", "probs")
TOKENS = {1: [150], 2: [97, 53], 4: [40, 1, 0, 109]}  # of each rank
# One rank uses NCCL. Under a sanitizer it starts slowly, and its probes count as errors.
sizes = pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.large), 2, 4])
several = pytest.mark.parametrize("size", [2, 4])


def make_problem(device, dtype=torch.bfloat16, tokens=150, top_k=TOP_K, **options):
    return routed_problem(device, dtype, tokens, EXPERTS, top_k, 96, 64, **options)


def own_slices(tokens=None):
    rank, size = dist.get_rank(), dist.get_world_size()
    ends = [0, *itertools.accumulate(tokens or TOKENS[size])]
    return slice(*ends[rank : rank + 2]), slice(
        rank * EXPERTS // size, (rank + 1) * EXPERTS // size
    )


def own_part(tensors, tokens=None):
    own_tokens, own_experts = own_slices(tokens)
    return {
        name: t[own_tokens if name in OF_TOKENS else own_experts] for name, t in tensors.items()
    }


def own_problem(problem, tokens=None):
    return problem.take_tokens(own_slices(tokens)[0]).replace(**own_part(problem.tensors, tokens))


def exchange(problem, **changes):
    return moefuse.distributed.moe(**problem.arguments(**changes), group=dist.group.WORLD)


def run(problem, wanted=None, **options):
    return problem.run(lambda **leaves: exchange(problem, **leaves, **options).y, wanted)


def expected_bits(problem):
    """Those of one process. But y and dx are rounded on each rank, and then summed over the ranks
    in the order in which the token names them."""
    size, ids, results = dist.get_world_size(), problem.expert_ids, problem.run()
    ranks = (ids // (EXPERTS // size)).where(ids >= 0, size)
    parts = [problem.replace(expert_ids=ids.where(ranks == r, -1)).run() for r in range(size + 1)]
    parts[-1] = {name: torch.zeros_like(part) for name, part in parts[-1].items()}
    for name in ("y", "x"):
        by_rank, total = torch.stack([part[name] for part in parts]).float(), 0
        for k, own in enumerate(ranks.T):
            is_first = (ranks[:, :k] != own[:, None]).all(1)
            total = total + by_rank[own, range(len(ids))] * is_first[:, None]
        results[name] = total.to(problem.dy.dtype)
    return results


def check_bits(problem, tokens=None, wanted=None):
    results = run(own_problem(problem, tokens), wanted)
    assert_same_bits(results, own_part(expected_bits(problem), tokens))
    return results


def follow_one_process(device, dtype):
    problem = make_problem(device, dtype)
    results, exact = check_bits(problem), own_part(problem.expected())
    assert results.keys() == {"y", "x", "w1", "w2", "probs", "b1", "b2"}
    for name in ("y", "x", "w1", "w2"):
        actual, wanted = results[name].cpu().double().flatten(0, -2), exact[name].flatten(0, -2)
        assert_rows_close(name, actual, wanted, TOLERANCES[dtype])


@sizes
def test_it_follows_one_process(on_ranks, device, dtype, size):
    on_ranks(size, follow_one_process, device, dtype)


def take_lopsided_batches(device):
    size, problem = dist.get_world_size(), make_problem(device)
    ids = problem.expert_ids
    check_bits(problem, [0] * (size - 1) + [150])
    for only in (0, EXPERTS - 1, -1):  # the other ranks' experts get nothing
        check_bits(problem.replace(expert_ids=torch.full_like(ids, only)))
    results = check_bits(problem.take_tokens(slice(0)), [0] * size)
    assert not any(result.any() for result in results.values())


@sizes
def test_ranks_without_tokens_or_slots_take_part(on_ranks, device, size):
    on_ranks(size, take_lopsided_batches, device)


def take_many_slots(device, tokens, top_k):
    size = dist.get_world_size()
    check_bits(make_problem(device, tokens=tokens * size, top_k=top_k), [tokens] * size)


@pytest.mark.parametrize(("tokens", "top_k"), [(33, 1), (20, 37), (2500, 2)])
@sizes
def test_other_numbers_of_slots(on_ranks, device, size, tokens, top_k):
    on_ranks(size, take_many_slots, device, tokens, top_k)


def take_awkward_input(device):
    problem = own_problem(make_problem(device), [75, 75])
    expected, ids = run(problem), problem.expert_ids
    x, probs = problem.tensors["x"], problem.tensors["probs"]
    is_skipped = (ids < 0) | (ids == EXPERTS)
    awkward = problem.replace(
        x=x.T.contiguous().T.unflatten(0, (3, 25)),
        probs=probs.masked_fill(is_skipped, torch.nan).double().T.contiguous().T,
        expert_ids=ids.int().repeat_interleave(2, dim=1)[:, ::2],
        dy=problem.dy.T.contiguous().T.unflatten(0, (3, 25)),
    )
    results = run(awkward)
    assert (results["y"].shape, results["probs"].dtype) == ((3, 25, 96), torch.float64)
    assert_same_bits(
        {n: t.reshape_as(expected[n]).to(expected[n]) for n, t in results.items()}, expected
    )

    without = run(problem.replace(probs=None))
    assert_same_bits(without, run(problem.replace(probs=torch.ones_like(probs))))


def test_strides_types_and_absent_probs(on_ranks, device):
    on_ranks(2, take_awkward_input, device)


def count_collectives(device, wanted, in_backward):
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        check_bits(make_problem(device), wanted=wanted)
    assert spy.call_count == 2 + in_backward


@pytest.mark.parametrize(
    ("wanted", "in_backward"), [(["x"], 2), (["probs"], 2), (["w1"], 1), (["b2"], 1), (None, 3)]
)
def test_only_wanted_gradients_travel(on_ranks, device, wanted, in_backward):
    on_ranks(2, count_collectives, device, wanted, in_backward)


def count_rows(device):
    problem = make_problem(device)
    own, local = own_problem(problem), EXPERTS // dist.get_world_size()
    kept = []
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy,
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t),
    ):
        run(own)
    _, rows, _, to_each, _ = spy.call_args_list[0].args
    ranks = own.expert_ids // local
    assert to_each == [(ranks == rank).any(1).sum() for rank in range(dist.get_world_size())]
    assert rows.nbytes == sum(to_each) * (2 * 96 + 128)
    assert kept[0] == ((problem.expert_ids // local == dist.get_rank()).sum(), 2 * 64)


@sizes
def test_a_token_travels_once_and_only_live_slots_are_kept(on_ranks, device, size):
    on_ranks(size, count_rows, device)


def follow_recipe(device, recipe):
    check_bits(make_problem(device).under(recipe))


@pytest.mark.parametrize(
    "recipe",
    [moefuse.FP8Block(), moefuse.MXFP8(), moefuse.NVFP4(stochastic_rounding=False)],
    ids=repr,
)
def test_under_a_recipe(on_ranks, device, recipe):
    on_ranks(2, follow_recipe, device, recipe)


def take_other_weights(device):
    problem = own_problem(make_problem(device)).replace(b1=None)
    w1, w2 = problem.tensors["w1"], problem.tensors["w2"]
    apart = exchange(problem, w1=moefuse.GateUp(*w1.chunk(2, dim=1)), w2=list(w2))
    assert apart.y.equal(exchange(problem).y)
    problem = problem.under(moefuse.FP8Block())
    quantized = exchange(problem, w2=moefuse.quantize(w2, "fp8_128x128"))
    assert quantized.y.equal(exchange(problem).y)
    assert quantized.dropped_slots is None


def test_weights_in_other_forms(on_ranks, device):
    on_ranks(2, take_other_weights, device)


def recompute(device, kind):
    problem = own_problem(make_problem(device))
    leaves = {name: t.detach().requires_grad_() for name, t in problem.tensors.items()}

    def forward(*tensors):
        return exchange(problem, **dict(zip(leaves, tensors, strict=True))).y

    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.moefuse.moe.default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    y = checkpoint(forward, *leaves.values(), **options)
    y.backward(problem.dy)
    assert_same_bits({"y": y.detach(), **{n: t.grad for n, t in leaves.items()}}, run(problem))


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing(on_ranks, device, kind):
    on_ranks(4, recompute, device, kind)


# ---- With a capacity ----


def ids_that_fit(ids, capacity, slot_capacity):
    """Senders keep their first tokens for each rank, and receivers their first experts' slots."""
    size = dist.get_world_size()
    kept, local = ids.where(ids < EXPERTS, -1).tolist(), EXPERTS // size
    senders = [rank for rank, count in enumerate(TOKENS[size]) for _ in range(count)]
    parcels, slots = collections.Counter(), collections.Counter()
    for sender, own in zip(senders, kept, strict=True):
        parcels.update({(sender, id // local) for id in own})
        own[:] = [id if parcels[sender, id // local] <= capacity else -1 for id in own]
    for expert, own, k in itertools.product(range(EXPERTS), kept, range(TOP_K)):
        if own[k] == expert:
            slots[expert // local] += 1
            own[k] = expert if slots[expert // local] <= (slot_capacity or ids.numel()) else -1
    return ids.new_tensor(kept)


def keep_to_capacity(device, capacity, slot_capacity):
    problem, options = make_problem(device), {"capacity": capacity, "slot_capacity": slot_capacity}
    ids = problem.expert_ids
    fitting = ids_that_fit(ids, capacity, slot_capacity)
    own = own_problem(problem)
    results, expected = run(own, **options), run(own_problem(problem.replace(expert_ids=fitting)))
    assert_same_bits(results, expected)
    dropped = exchange(own, **options).dropped_slots
    assert (dropped.dtype, dropped.device) == (torch.int64, ids.device)
    assert dropped == ((fitting < 0) & (ids >= 0) & (ids < EXPERTS)).sum()
    return dropped.item()


@pytest.mark.parametrize(
    ("capacity", "slot_capacity", "drops"),
    [(150, None, False), (150, 450, False), (30, None, True), (150, 70, True), (1, 2, True)],
)
@sizes
def test_what_finds_no_room_is_dropped_and_counted(
    on_ranks, device, size, capacity, slot_capacity, drops
):
    assert all(on_ranks(size, keep_to_capacity, device, capacity, slot_capacity)) == drops


def replay_graph():
    problem, options = make_problem("cuda"), {"capacity": 140, "slot_capacity": 380}
    leaves = {name: t.detach().requires_grad_() for name, t in problem.tensors.items()}

    def step():
        y, dropped = exchange(problem, **leaves, **options)
        gradients = torch.autograd.grad(y, list(leaves.values()), problem.dy)
        return {"y": y.detach(), "dropped": dropped, **dict(zip(leaves, gradients, strict=True))}

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        torch.cuda.set_sync_debug_mode("error")
        step()
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
        with pytest.raises(ValueError, match="capacity: expected one in a CUDA graph"):
            exchange(problem)
    drops = []
    for skipped in (0.0, 0.5, 1.0):
        problem.expert_ids.copy_(draw_ids(150, EXPERTS, TOP_K, skipped, seed=1))
        graph.replay()
        assert_same_bits(captured, step())
        drops.append(captured["dropped"].item())
    return drops


def test_a_graph_follows_new_ids_and_reports_overflow(on_ranks, gpu):
    assert on_ranks(1, replay_graph) == [[70, 0, 0]]


# ---- Errors ----


def halve_width(problem):
    return {
        "w1": problem.tensors["w1"][:, :64],
        "w2": problem.tensors["w2"][..., :32],
        "b1": None,
    }


DISAGREEMENTS = {
    "top_k": lambda p: {"expert_ids": p.expert_ids[:, :2], "probs": None},
    "hidden_size": lambda p: {
        **{name: p.tensors[name][..., :32] for name in ("x", "w1", "b2")},
        "w2": p.tensors["w2"][:, :32],
    },
    "expert_size": halve_width,
    "num_experts": lambda p: {n: torch.cat([p.tensors[n]] * 2) for n in ("w1", "w2", "b1", "b2")},
    "dtype": lambda p: {name: tensor.half() for name, tensor in p.tensors.items()},
    "capacity": lambda _: {"capacity": 77},
    "x.requires_grad": lambda p: {"x": p.tensors["x"].detach().requires_grad_()},
    "y.requires_grad": lambda p: {"w2": p.tensors["w2"].detach().requires_grad_()},
}


def disagree(device, name):
    problem = own_problem(make_problem(device))
    changes = DISAGREEMENTS[name](problem) if dist.get_rank() == 1 else {}
    with pytest.raises(ValueError, match=f"{name}: expected the same on all ranks") as raised:
        exchange(problem, **changes)
    check_bits(make_problem(device))  # the ranks are still in step
    return str(raised.value)


@pytest.mark.parametrize("name", DISAGREEMENTS)
@several
def test_ranks_that_disagree_all_get_one_message(on_ranks, device, size, name):
    (message,) = set(on_ranks(size, disagree, device, name))
    if name == "dtype":
        assert message.endswith("got torch.bfloat16 on rank 0 and torch.float16 on rank 1")


BAD_INPUT = {
    "w2: expected shape [E, H, F] = [4, 32, 64]": lambda p: {"x": p.tensors["x"][:, :32]},
    "w2: expected bfloat16": lambda p: {"w2": p.tensors["w2"].half()},
    "expert_ids: expected a tensor": lambda p: {"expert_ids": p.expert_ids.tolist()},
    "expected 0 to 7, or -1 or 8 to skip": lambda p: {"expert_ids": p.expert_ids + 9},
    "capacity: expected an int or None, got 1.25": lambda _: {"capacity": 1.25},
    "capacity: expected 1 to": lambda _: {"capacity": 0},
    "capacity: expected at most 178956970 for 2 ranks": lambda _: {"capacity": 2**30},
    "slot_capacity: expected None, as capacity is": lambda _: {"slot_capacity": 9},
}


def refuse_alone(message):
    problem = own_problem(make_problem("cpu"))
    call = partial(exchange, problem)
    if dist.get_rank() == 1:
        call = partial(call, **BAD_INPUT[message](problem))
    else:
        message = "rank 1 of the expert group refused its input"
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call()
    check_bits(make_problem("cpu"))


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_on_one_rank_leaves_no_other_waiting(on_ranks, message):
    on_ranks(2, refuse_alone, message)


def change_shapes_with_a_capacity():
    problem = own_problem(make_problem("cuda"))
    exchange(problem, capacity=150)
    changes = DISAGREEMENTS["top_k"](problem) if dist.get_rank() == 1 else {}
    with pytest.raises((ValueError, RuntimeError)) as raised:
        exchange(problem, capacity=150, **changes).y.cpu()
    return str(raised.value)


@pytest.mark.large
def test_with_a_capacity_a_later_disagreement_ends_in_an_assertion(on_ranks, worlds, gpu):
    unchanged, changed = on_ranks(2, change_shapes_with_a_capacity)
    worlds[2].stop()  # the assertion has ended its use of the GPU
    assert "device-side assert" in unchanged
    assert "top_k: expected the same on all ranks" in changed


def test_a_group_is_needed():
    with pytest.raises(TypeError, match="group: expected a ProcessGroup or a DeviceMesh"):
        moefuse.distributed.moe(**make_problem("cpu").arguments(), group=None)
