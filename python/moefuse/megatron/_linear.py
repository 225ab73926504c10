"""A GroupedLinear that is initialised, labelled and checkpointed as Megatron expects."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from moefuse.ops import GroupedLinear

Offsets = tuple[tuple[int, int, int], ...]
"""Of a shard, along each leading axis of a checkpoint's tensor: axis, index and count."""


def _waits_for_parameters(hook: Callable[..., Any]) -> bool:
    """The one forward pre-hook of Megatron's DDP does nothing else, and ignores the inputs."""
    return bool(getattr(hook, "__module__", None) == DistributedDataParallel.__module__)


def _device(config: TransformerConfig) -> str | int:
    if config.use_cpu_initialization:
        return "cpu"
    return "meta" if config.init_model_with_meta_device else torch.cuda.current_device()


class ExpertLinear(GroupedLinear):
    """This rank's shard of FC1 or FC2. Expert tensor parallelism divides F, which is axis 0 of
    FC1's matrices and axis 1 of FC2's. The token dispatcher does all its communication."""

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        split_axis: Literal[0, 1],
    ) -> None:
        is_fc1 = split_axis == 0
        has_gate = is_fc1 and config.gated_linear_unit
        # The base class draws the weights, which takes all of these.
        self.config, self._groups, self._split_axis = config, groups, split_axis
        self._init_method = config.init_method if is_fc1 else config.output_layer_init_method
        # A shard of [gate; up] has a piece of each half. One of interleaved rows is in one piece.
        self._pieces = 2 if has_gate and config.moe_mlp_glu_interleave_size is None else 1

        hidden = config.moe_latent_size or config.hidden_size
        width = config.moe_ffn_hidden_size // groups.expt_tp.size() * (2 if has_gate else 1)
        super().__init__(
            num_local_experts,
            in_features=hidden if is_fc1 else width,
            out_features=width if is_fc1 else hidden,
            bias=config.add_bias_linear,
            device=_device(config),
            dtype=config.params_dtype,
            accumulate_into_main_grad=config.gradient_accumulation_fusion,
            delay_wgrad_compute=config.delay_wgrad_compute
            or config.overlap_dispatch_backward_with_experts_wgrad,
            scale_bias=not (is_fc1 or config.moe_apply_probs_on_input),
        )

        # Only then do the ranks that hold an expert's replicas differ from those of a dense layer.
        has_own_groups = (
            config.expert_model_parallel_size > 1
            or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
            or config.gtp_weight_remat_size > 1
        )
        for parameter in self.parameters():
            vars(parameter)["allreduce"] = not has_own_groups
            if is_fc1 or parameter.ndim == 2:
                tensor_parallel.set_tensor_model_parallel_attributes(
                    parameter, True, split_axis, self._pieces
                )

    def _draw(self, matrix: Tensor) -> None:
        if not self.config.perform_initialization:
            return
        if not self.config.use_cpu_initialization:
            stream = tensor_parallel.get_expert_parallel_rng_tracker_name()
            with tensor_parallel.get_cuda_rng_tracker().fork(stream):
                self._init_method(matrix)
            return
        # The ranks share the CPU's seed, so each draws the whole matrix and keeps its own pieces.
        rank, size = self._groups.expt_tp.rank(), self._groups.expt_tp.size()
        shape, axis = list(matrix.shape), self._split_axis
        shape[axis] *= size
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._init_method(whole)
        matrix.copy_(torch.cat(whole.chunk(self._pieces * size, axis)[rank::size], axis))

    def wait_for_parameters(self) -> None:
        """What a call of this module would do first under DDP's `overlap_param_gather`."""
        for hook in filter(_waits_for_parameters, self._forward_pre_hooks.values()):
            hook(self, ())

    def _has_pre_hooks_to_call(self) -> bool:
        return not all(map(_waits_for_parameters, self._forward_pre_hooks.values()))

    def _extra_state_key(self, index: int) -> str:
        return f"_extra_state{index or ''}"

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: Offsets = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Each expert is an index along one more leading axis of `weight`, `bias` and
        `_extra_state`, or under `singleton_local_shards` has keys that start with its number."""
        ep, is_singleton = self._groups.ep, (metadata or {}).get("singleton_local_shards")
        split_axes = {"weight": 0, "bias": 0} if self._split_axis == 0 else {"weight": 1}
        weights, biases, shards = self._weights(), self._biases(), {}
        for index in range(self.num_groups):
            expert = ep.rank() * self.num_groups + index
            state = {"weight": weights[index], "_extra_state": self.get_extra_state()}
            if biases:
                state["bias"] = biases[index]
            position = len(sharded_offsets), expert, ep.size() * self.num_groups
            saved_prefix = f"{expert}.{prefix}" if is_singleton else prefix
            saved = make_sharded_tensors_for_checkpoint(
                state,
                saved_prefix,
                split_axes,
                sharded_offsets if is_singleton else (*sharded_offsets, position),
                tp_group=self._groups.expt_tp,
                dp_cp_group=self._groups.expt_dp,
            )
            for kind in state:
                name = self._extra_state_key(index) if kind == "_extra_state" else f"{kind}{index}"
                shards[prefix + name] = saved[saved_prefix + kind]
        return shards

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        for index in range(1, self.num_groups):  # a module has a place for only one
            state_dict.pop(prefix + self._extra_state_key(index), None)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)
