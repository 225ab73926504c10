"""A Problem as a trainer holds it: ops with parameters of their own, called again and again."""

import torch

import routes
from moefuse import ops


class Model(torch.nn.Module):
    """`main_grad` is the dtype of such buffers, which start as zeros."""

    def __init__(self, problem, *, fused=True, main_grad=None, packed=False, **options):
        super().__init__()
        self.problem, self.fused, self.packed = problem, fused, packed
        self.counts = torch.tensor(problem.counts, device=problem.dy.device)
        self.inputs = {
            name: tensor.detach().clone().requires_grad_()
            for name, tensor in problem.tensors.items()
            if name in ("x", "probs", "bias_scale")
        }
        links = routes.chain(
            problem.activation,
            problem.tensors,
            None,
            lambda part, _: torch.nn.Parameter(part.detach().clone()),
            packed=packed,
            accumulate_into_main_grad=main_grad is not None,
            **options,
        )
        self.mlp = ops.Sequential(*(op for op, _ in links))
        if main_grad is not None:
            for weight in self.weights():
                weight.main_grad = torch.zeros_like(weight, dtype=main_grad)

    @property
    def linears(self):
        return list(self.mlp)[::2]

    def weights(self, *linears):
        return [
            parameter
            for op in linears or self.linears
            for name, parameter in op.named_parameters()
            if name.startswith("weight")
        ]

    def forward(self, x, counts, probs=None, bias_scale=None, **keywords):
        last = [counts] if bias_scale is None else [counts, bias_scale]
        extra_inputs = [last] if len(self.mlp) == 1 else [[counts], [probs], last]
        if self.fused:
            return self.mlp(x, *(extra for extras in extra_inputs for extra in extras), **keywords)
        for op, extras in zip(self.mlp, extra_inputs, strict=True):
            x = op(x, *extras, **keywords.get("op_kwargs", {}).get(op, {}))
        return x

    def output(self, **keywords):
        return self(counts=self.counts, **self.inputs, **keywords)

    def step(self, **keywords):
        y = self.output(**keywords)
        y.backward(self.problem.dy)
        return y.detach()

    def backward_dw(self):
        for op in reversed(self.linears):
            op.backward_dw()

    def weight_gradients(self, attribute="grad"):
        """Packed, under the names that a Problem gives them."""
        names = ["w"] if len(self.mlp) == 1 else ["w1", "w2"]
        return {
            name: self._pack([getattr(weight, attribute) for weight in self.weights(op)])
            for name, op in zip(names, self.linears, strict=True)
        }

    def other_gradients(self):
        gradients = {name: tensor.grad for name, tensor in self.inputs.items()}
        names = ["bias"] if len(self.mlp) == 1 else ["b1", "b2"]
        for name, op in zip(names, self.linears, strict=True):
            if biases := [p.grad for key, p in op.named_parameters() if key.startswith("bias")]:
                gradients[name] = self._pack(biases)
        return gradients

    def _pack(self, gradients):
        return gradients[0].clone() if self.packed else torch.stack(gradients)
