"""Random routed layers, and what they come to: in FP64 slot by slot, or by the grouped layer."""

import dataclasses

import torch

import moefuse
import reference
from problems import Exact, Normal, mlp_problem, polynomial_glu, results_of


@dataclasses.dataclass(frozen=True)
class RoutedProblem:
    tensors: dict  # by the layer's argument names
    expert_ids: torch.Tensor
    dy: torch.Tensor
    activation: object
    recipe: object = None

    @property
    def experts(self):
        return len(self.tensors["w2"])

    def replace(self, **changes):
        """With other tensors. None leaves one out."""
        fields = {name: changes.pop(name) for name in ("dy", "expert_ids") if name in changes}
        merged = {name: t for name, t in {**self.tensors, **changes}.items() if t is not None}
        return dataclasses.replace(self, tensors=merged, **fields)

    def under(self, recipe):
        return dataclasses.replace(self, recipe=recipe)

    def take_tokens(self, tokens):
        taken = {name: self.tensors[name][tokens] for name in ("x", "probs")}
        return self.replace(dy=self.dy[tokens], expert_ids=self.expert_ids[tokens], **taken)

    def arguments(self, **changes):
        own = {"expert_ids": self.expert_ids, "activation": self.activation, "recipe": self.recipe}
        return {"probs": None, **self.tensors, **own, **changes}

    def forward(self, **changes):
        return moefuse.moe(**self.arguments(**changes))

    def run(self, forward=None, wanted=None):
        """y, and each wanted gradient under the name of its input."""
        leaves = {
            name: self.tensors[name].detach().requires_grad_() for name in wanted or self.tensors
        }
        if isinstance(self.recipe, moefuse.NVFP4):
            torch.manual_seed(0)  # for stochastic rounding
        return results_of((forward or self.forward)(**leaves), leaves, self.dy)

    def sorted_slots(self):
        """The live slots' numbers in the order of their rows, and the experts' counts."""
        ids = self.expert_ids.flatten().cpu()
        ids = ids.where(ids >= 0, self.experts)
        counts = ids.bincount(minlength=self.experts + 1)[: self.experts].tolist()
        return ids.argsort(stable=True)[: sum(counts)], counts

    def expected(self, every_rounding=False):
        leaves = {
            name: t.detach().cpu().double().requires_grad_() for name, t in self.tensors.items()
        }
        (slots, counts), dtype = self.sorted_slots(), self.dy.dtype
        tokens = slots // self.expert_ids.shape[1]
        other_type = dtype if every_rounding else torch.float64
        probs = leaves["probs"].flatten()[slots] if "probs" in leaves else None
        rows = reference.mlp(
            reference.Round.apply(leaves["x"][tokens], dtype, other_type),
            *(leaves["w1"], leaves["w2"], counts, probs),
            b1=leaves.get("b1"),
            b2=leaves.get("b2"),
            bias_scale=probs,
            activation=self.activation,
            z_type=dtype,
            other_type=other_type,
        )
        rows = reference.Round.apply(rows, other_type, torch.float64)
        y = torch.zeros_like(leaves["x"]).index_add(0, tokens, rows)
        return results_of(y, leaves, self.dy.cpu().double())

    def by_grouped_layer(self, x, w1, w2, probs, **biases):
        """The same bits: rows copied into order, and summed in FP32 one slot after the other."""
        slots, counts = self.sorted_slots()
        slots, top_k = slots.to(x.device), self.expert_ids.shape[1]
        own_probs = probs.flatten()[slots]
        rows = moefuse.grouped_mlp(
            *(_Repeat.apply(x, top_k).flatten(0, 1)[slots], w1, w2, counts, own_probs),
            **biases,
            bias_scale=own_probs if "b2" in biases else None,
            activation=self.activation,
            recipe=self.recipe,
        )
        by_slot = rows.new_zeros(self.expert_ids.numel(), x.shape[1]).index_put((slots,), rows)
        return _sum_slots(by_slot.unflatten(0, (-1, top_k)))


def _sum_slots(by_slot):
    return sum(by_slot.float().unbind(1)).to(by_slot.dtype)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, top_k):
        return x[:, None].repeat(1, top_k, 1)

    @staticmethod
    def backward(ctx, gradient):
        return _sum_slots(gradient), None


def draw_ids(tokens, experts, top_k, skipped=0.0, seed=0):
    """Unevenly, with none for the second expert, and at times one expert twice for a token."""
    generator = torch.Generator().manual_seed(seed)
    shares = torch.rand(experts, generator=generator) + 0.05
    shares[1:2] = 0
    ids = shares.multinomial(tokens * top_k + 1, replacement=True, generator=generator)[1:]
    dice = torch.rand(ids.shape, generator=generator)
    ids = ids.masked_fill(dice < skipped, -1).masked_fill(dice < skipped / 2, experts)
    return ids.view(tokens, top_k)


def routed_problem(
    device, dtype, tokens=150, experts=5, top_k=3, hidden=256, width=128, *, skipped=0.1, **options
):
    grouped = mlp_problem(device, dtype, [tokens] + [0] * (experts - 1), hidden, width, **options)
    probs = options.get("data", Normal)(device, dtype).scales(tokens * top_k).view(tokens, top_k)
    tensors = grouped.replace(probs=probs.to(device), bias_scale=None).tensors
    ids = draw_ids(tokens, experts, top_k, skipped).to(device)
    return RoutedProblem(tensors, ids, grouped.dy, grouped.activation)


def exact_routed(device, dtype=torch.bfloat16, *shape, interleave=None, **options):
    options = {"hidden": 72, "width": 40, **options}
    activation = polynomial_glu(interleave)
    return routed_problem(device, dtype, *shape, activation=activation, data=Exact, **options)
