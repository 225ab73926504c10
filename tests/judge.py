"""Comparisons in which one bad row cannot hide among many good ones."""

import torch

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3, torch.float32: 1e-5}


def assert_rows_close(label, actual, expected, tolerance, least_scale=0.0):
    """Each row's L2 error, relative to its norm. A row that is small by cancellation is held to the
    typical norm instead. Where all rows are zero, only zero passes."""
    norms = expected.norm(dim=1)
    scales = norms.maximum(norms.square().mean().sqrt()).clamp_min(least_scale)
    errors = (actual - expected).norm(dim=1)
    bad = (~(errors <= tolerance * scales)).nonzero().flatten().tolist()
    assert not bad, f"{label}: rows {bad[:8]} are off by {(errors / scales)[bad[:8]].tolist()}"


def assert_matches_reference(problem, results=None, tolerance=None, every_rounding=False):
    results = results or problem.run()
    expected = problem.expected(every_rounding)
    tolerance = tolerance or TOLERANCES[problem.dy.dtype]
    sizes = [*problem.counts, len(problem.dy) - sum(problem.counts)]
    for name, result in results.items():
        like = problem.tensors.get(name, problem.dy)
        assert (result.shape, result.dtype, result.device) == (like.shape, like.dtype, like.device)
        actual, wanted = result.cpu().double(), expected[name]
        least_scale = 0.0
        if actual.ndim == 1:  # each is the dot product of dy with a row of values near 1
            actual, wanted, least_scale = (
                actual[:, None],
                wanted[:, None],
                problem.dy.shape[1] ** 0.5,
            )
        if name in ("y", "x", "probs", "bias_scale"):
            (*actual, spare), (*wanted, _) = actual.split(sizes), wanted.split(sizes)
            assert not spare.any(), f"{name}: spare rows are not zero"
        for expert, parts in enumerate(zip(actual, wanted, strict=True)):
            assert_rows_close(
                f"{name} of expert {expert}", *torch.atleast_2d(parts), tolerance, least_scale
            )


def assert_equals_reference(problem, results=None):
    """For problems on Exact data."""
    results, expected = results or problem.run(), problem.expected(every_rounding=True)
    for name, result in results.items():
        torch.testing.assert_close(
            result.cpu(),
            expected[name].to(result.dtype),
            rtol=0,
            atol=0,
            msg=lambda m, n=name: f"{n}: {m}",
        )


def assert_follows_recipe(problem, recipe, results):
    """For MLPs on normal data. A last bit of z may tip a row's largest value of h into the next
    code, 9% away in E4M3, so rows cannot be judged one by one. Whole results must be much closer to
    the recipe than it is to the exact layer."""
    by_recipe, exact = problem.under(recipe).expected(), problem.expected()
    for name in ("y", "x", "w1", "w2", "probs", "b1"):
        error = (results[name].cpu() - by_recipe[name]).norm()
        assert error < (by_recipe[name] - exact[name]).norm() / 3, name


def assert_bits_of_unfused(problem, results):
    """But for dprobs, whose terms the two add up in different orders."""
    unfused = problem.by("ops unfused").run()
    torch.testing.assert_close(results["probs"], unfused.pop("probs"), rtol=1e-4, atol=1e-4)
    assert_same_bits(unfused, results)


def assert_same_bits(results, others):
    for name, result in results.items():
        torch.testing.assert_close(
            result, others[name], rtol=0, atol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
