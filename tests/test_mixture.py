"""moefuse.MoE."""

import copy

import pytest
import torch

import moefuse
import reference
from judge import TOLERANCES, assert_rows_close, assert_same_bits


def make_layer(device="cpu", dtype=torch.float32, **options):
    torch.manual_seed(0)
    layer = moefuse.MoE(64, 32, 6, 2, device=device, dtype=dtype, **options)
    return layer, torch.randn(3, 50, 64, device=device, dtype=dtype)


def results_of(layer, x, forward=None, **keywords):
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    run = layer if forward is None else forward
    y, logits, loss = run(leaves["x"], return_router=True, **keywords)
    gradients = torch.autograd.grad(y.square().sum() + 10 * loss, list(leaves.values()))
    return {"y": y, "logits": logits, "loss": loss, **dict(zip(leaves, gradients, strict=True))}


def dense_reference(layer, chosen):
    """Every expert on every token. `chosen` is [..., E], and true for a token's own."""

    def forward(x, return_router):
        logits = x @ layer.router.weight.T
        scores = logits.softmax(-1) if layer.scoring == "softmax" else logits.sigmoid()
        probs = scores * chosen
        probs = probs / probs.sum(-1, keepdim=True) if layer.renormalize else probs
        z = torch.einsum("bth,efh->btef", x, layer.w1)
        h = reference.activate(z.flatten(0, 2), layer.activation).unflatten(0, z.shape[:3])
        shares = (scores / scores.sum(-1, keepdim=True)).mean((0, 1))
        loss = len(shares) * (chosen.sum((0, 1)).double() / chosen.sum() * shares).sum()
        return torch.einsum("bte,btef,ehf->bth", probs, h, layer.w2), logits, loss

    return forward


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("activation", [moefuse.SwiGLU(), moefuse.ReLU2()], ids=repr)
def test_against_dense_experts(device, activation, scoring, renormalize):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    options = {"activation": activation, "scoring": scoring, "renormalize": renormalize}
    layer, x = make_layer(device, dtype, **options)
    results = results_of(layer, x)
    top = results["logits"].topk(2).indices.cpu()
    chosen = torch.zeros(3, 50, 6, dtype=torch.bool).scatter(-1, top, True)
    exact = copy.deepcopy(layer).to("cpu", torch.float64)
    expected = results_of(exact, x.cpu().double(), dense_reference(exact, chosen))
    for name, wanted in expected.items():
        actual = results[name].cpu().double().reshape(1, -1)
        assert_rows_close(name, actual, wanted.reshape(1, -1), 1.5 * TOLERANCES[dtype])


def test_parameters_and_their_first_values():
    layer, x = make_layer()
    shapes = {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()}
    assert shapes == {"router.weight": (6, 64), "w1": (6, 64, 64), "w2": (6, 64, 32)}
    assert layer.w2.std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.05)
    assert layer(x).equal(layer(x, return_router=True).y)
    assert layer(x[0, 0]).shape == (64,)
    assert moefuse.MoE(64, 32, 6, 2, device="meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_ends_of_the_balance_loss(scoring):
    layer, x = make_layer(scoring=scoring, renormalize=True)
    with torch.no_grad():
        layer.router.weight.zero_()
        assert layer(x, return_router=True).balance_loss.item() == pytest.approx(1)
        layer.router.weight.fill_(-9)[:2] = -4  # all sigmoids underflow
        y, _, loss = layer(torch.ones_like(x), return_router=True)
        assert loss.item() == pytest.approx(6 / 2)
        assert y.isfinite().all()
        assert y.any()


def test_padding_counts_for_nothing(device):
    layer, x = make_layer(device, torch.bfloat16)
    mask = (torch.arange(50) < torch.tensor([[50], [0], [17]])).to(device)
    padded = results_of(layer, x.masked_fill(~mask[..., None], torch.nan), mask=mask.long())
    for name, wanted in results_of(layer, x[mask]).items():
        actual = padded[name][mask] if name in ("x", "y", "logits") else padded[name]
        assert_rows_close(name, actual.float().reshape(1, -1), wanted.float().reshape(1, -1), 5e-3)
    assert not padded["y"][~mask].any()
    assert not padded["x"][~mask].any()


def test_no_tokens(device):
    layer, x = make_layer(device, torch.bfloat16)
    assert not any(result.any() for result in results_of(layer, x[:0]).values())


def test_its_recipe(device):
    (layer, x), recipe = make_layer(device, torch.bfloat16), moefuse.FP8Block()
    with moefuse.autocast(recipe):
        expected = results_of(layer, x)
    assert not expected["y"].equal(layer(x))
    assert_same_bits(results_of(*make_layer(device, torch.bfloat16, recipe=recipe)), expected)


def test_it_compiles_whole(device):
    torch.compiler.reset()
    layer, x = make_layer(device, torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (x, x[:2, :17].clone()):
            assert_same_bits(results_of(layer, tokens, compiled), results_of(layer, tokens))


def test_it_never_waits_for_the_gpu(gpu):
    layer, x = make_layer(gpu, torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert results_of(layer, x)["y"].shape == x.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: moefuse.MoE(60, 32, 6, 2),
            "hidden_size: expected a positive multiple of 8, got 60",
        ),
        (lambda: moefuse.MoE(64, 32, 6, 7), "top_k: expected 1 to num_experts = 6, got 7"),
        (lambda: moefuse.MoE(64, 32, 6, 2, scoring="relu"), "scoring: expected 'softmax' or"),
        (lambda: moefuse.MoE(64, 32, 6, 2, activation="silu"), "activation: expected SwiGLU"),
        (lambda: make_layer()[0](torch.ones(5, 32)), r"x: expected shape \[..., 64\], got \[5, 32"),
        (lambda: make_layer()[0](torch.ones(5, 64), torch.ones(4)), r"mask: expected shape \[5\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
