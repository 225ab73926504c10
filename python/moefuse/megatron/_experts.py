"""The module that MoELayer calls."""

from contextlib import AbstractContextManager, nullcontext

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from moefuse import ops, recipes
from moefuse.megatron import _config
from moefuse.megatron._activations import activation_op
from moefuse.megatron._linear import ExpertLinear


class GroupedExperts(TEGroupedMLP):  # type: ignore[misc]
    """The experts of one rank. The class is its own builder: `MoESubmodules(GroupedExperts)`.

    Of its base class it uses only `sharded_state_dict`, and the type itself, by which Megatron's
    FSDP and upcycling tell experts from other modules.

    Attributes:
        recipe: that of the config's `fp8` or `fp4`. None leaves it to `moefuse.autocast`.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *,
        pg_collection: ProcessGroupCollection | None = None,
        name: str | None = None,
    ) -> None:
        MegatronModule.__init__(self, config)
        if pg_collection is None:
            pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group = pg_collection.ep, pg_collection.expt_tp
        _config.check(config, self.tp_group.size())
        self.recipe = _config.recipe_of(config)
        activation = activation_op(config)
        self.linear_fc1 = ExpertLinear(num_local_experts, config, pg_collection, split_axis=0)
        self.linear_fc2 = ExpertLinear(num_local_experts, config, pg_collection, split_axis=1)
        # Not a submodule, which would give every parameter a second name.
        self.__dict__["_mlp"] = ops.Sequential(self.linear_fc1, activation, self.linear_fc2)

    def _current_mlp(self) -> ops.Sequential:
        mlp: ops.Sequential = self._mlp
        for key, name in (("0", "linear_fc1"), ("2", "linear_fc2")):
            linear = mlp._modules[key] = self._modules[name]
            if not isinstance(linear, ExpertLinear):  # such as a wrapper that adds an adapter
                raise TypeError(f"{name}: expected an ExpertLinear, got {type(linear).__name__}")
        return mlp

    def _precision(self) -> AbstractContextManager[None]:
        return nullcontext() if self.recipe is None else recipes.autocast(self.recipe)

    def forward(
        self,
        rows: Tensor,
        tokens_per_expert: Tensor,
        probs: Tensor,
        output_buffer: Tensor | None = None,
        grad_input_buffer: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """`rows` is [R, H], sorted by expert, and `probs` is [R]. The result includes FC2's bias,
        so there is none to return beside it."""
        mlp, fc1, fc2 = self._current_mlp(), self.linear_fc1, self.linear_fc2
        fc1.wait_for_parameters()
        fc2.wait_for_parameters()

        scales: Tensor | None = probs
        if self.config.moe_apply_probs_on_input:
            if grad_input_buffer is not None:  # FC1's input gradient is not that of `rows`
                raise ValueError(
                    "grad_input_buffer: expected none with moe_apply_probs_on_input, got a tensor"
                )
            rows, scales = (rows * probs[:, None]).to(rows.dtype), None
        extra_inputs = [tokens_per_expert, scales, tokens_per_expert]
        if fc2.scale_bias:
            extra_inputs.append(scales)
        buffers = None
        if output_buffer is not None or grad_input_buffer is not None:
            buffers = {0: {"grad_input": grad_input_buffer}, 2: {"output": output_buffer}}
        with self._precision():
            return mlp(rows, *extra_inputs, op_kwargs=buffers), None

    def backward_dw(self) -> None:
        """Computes the oldest delayed weight gradients, if there are any."""
        self.linear_fc2.backward_dw()
        self.linear_fc1.backward_dw()

    def fusion_report(self) -> ops.FusionReport:
        """Whether a call would run as one fused MLP, on which kernels, and if not, why."""
        with self._precision():
            return self._current_mlp().fusion_report()
