"""y[r] = scales[r] * f(x[r])."""

from torch import Tensor

from moefuse import _autograd, _inputs
from moefuse.activations import Activation, ClampedGeGLU, ReLU2, SwiGLU
from moefuse.ops._operation import Operation


class ScaledActivation(Operation):
    """`activation_recompute_in_mlp` demands what a fused MLP does anyway: to rebuild this op's
    output in the backward pass instead of keeping it. Unfused, it is an error."""

    def __init__(self, activation: Activation, activation_recompute_in_mlp: bool) -> None:
        super().__init__()
        activation._settings()  # refuses values of the wrong type
        self.activation = activation
        self.activation_recompute_in_mlp = activation_recompute_in_mlp

    def extra_repr(self) -> str:
        return repr(self.activation)

    def forward(self, input: Tensor, scales: Tensor) -> Tensor:
        """`input` is [..., 2F], or [..., F] without a gate. `scales` has one value per row."""
        if self.activation_recompute_in_mlp:
            raise ValueError(
                "activation_recompute_in_mlp: expected False for an activation that is not fused, "
                "got True; Sequential.fusion_report() says why it is not"
            )
        _inputs.check_x("input", input)
        y: Tensor = _autograd.activation(
            _inputs.cast(
                _inputs.flatten(input), _inputs.autocast_dtype(_inputs.device_kind(input))
            ),
            _inputs.per_row("scales", scales, input),
            input.shape[-1] // self.activation.inputs,
            *self.activation._settings(),
        )
        return _inputs.unflatten(y, input)


class ScaledSwiGLU(ScaledActivation):
    """moefuse.SwiGLU, whose `interleave` is `glu_interleave_size` here."""

    def __init__(
        self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False
    ) -> None:
        super().__init__(SwiGLU(glu_interleave_size), activation_recompute_in_mlp)


class ScaledClampedQGeGLU(ScaledActivation):
    """moefuse.ClampedGeGLU, whose `offset` is `glu_linear_offset` here."""

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        activation_recompute_in_mlp: bool = False,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
    ) -> None:
        activation = ClampedGeGLU(limit, alpha, glu_linear_offset, glu_interleave_size)
        super().__init__(activation, activation_recompute_in_mlp)


class ScaledSReLU(ScaledActivation):
    """moefuse.ReLU2."""

    def __init__(self, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(ReLU2(), activation_recompute_in_mlp)
