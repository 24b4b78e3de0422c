"""The gated delta rule, KDA and Mamba-2, on vLLM's state pools and by its metadata."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tilegate.compat.vllm import recurrences
from tilegate.compat.vllm.choices import log_others, takes
from tilegate.compat.vllm.recurrences import NULL_BLOCK_ID


class Batch(NamedTuple):
    tokens: int
    cu_seqlens: Tensor
    slots: Tensor
    prompt_slots: Tensor | None = None
    is_continued: Tensor | None = None
    """Which of `prompt_slots` hold a state. The others still hold what some other request left."""


class OnPools(MambaBase):
    """Goes before one of vLLM's layers, whose own code runs if it is not taken."""

    is_taken = False

    def choose(self, kind: str, obstacles: Mapping[str, object]) -> None:
        config = get_current_vllm_config()
        shared = {
            "speculative decoding is on": config.speculative_config,
            "--use-replayssm is set": config.cache_config.use_replayssm,
            "VLLM_SSM_CONV_STATE_LAYOUT is DS": is_conv_state_dim_first(),
            "its states are not floats of 16 or 32 bits": any(t.itemsize < 2 for t in self.get_state_dtype()),
        }
        self.is_taken = takes(self.prefix, kind, {**shared, **obstacles})
        self.conv1d._cpu_skip_gemm_dispatch = self.is_taken  # or a CPU's loader would repack its weights

    def get_cache_checkpoint_alignment(self) -> int | None:
        """Without checkpoints, the scheduler ends a chunk wherever the prefix cache wants a state."""
        return None if self.is_taken else super().get_cache_checkpoint_alignment()

    def batch_of(self, metadata: Any) -> Batch:
        cu_seqlens, slots = metadata.non_spec_query_start_loc, metadata.non_spec_state_indices_tensor
        prompts = metadata.prefill_state_indices, metadata.prefill_has_initial_state
        return Batch(metadata.num_actual_tokens, cu_seqlens, slots, *prompts)

    def run(
        self, program: Callable[..., Any], per_token: Sequence[Tensor], *weights: Any, **constants: Any
    ) -> None:
        """The first of `per_token` takes the result."""
        if metadata := (get_forward_context().attn_metadata or {}).get(self.prefix):
            batch, pools = self.batch_of(metadata), self.kv_cache
        else:
            batch, pools = self._rehearsal(per_token[0])
        if batch.prompt_slots is not None:
            fresh = torch.where(batch.is_continued, NULL_BLOCK_ID, batch.prompt_slots).long()
            for pool in pools:
                pool.index_fill_(0, fresh, 0)
        rows = (tensor[: batch.tokens] for tensor in per_token)
        program(batch.cu_seqlens, batch.slots, *pools, *rows, *weights, **constants)

    def _rehearsal(self, out: Tensor) -> tuple[Batch, list[Tensor]]:
        """vLLM measures memory before there are pools. One prompt without a slot shows ours, and compiles."""
        bounds = torch.arange(2, dtype=torch.int32, device=out.device) * len(out)
        states = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        pools = [out.new_empty(1, *shape, dtype=dtype) for shape, dtype in states]
        return Batch(len(out), bounds, bounds.new_full((1,), NULL_BLOCK_ID)), pools


class TilegateGatedDeltaRule(OnPools, QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        obstacles = {
            "the model is not in bf16": self.model_config.dtype != torch.bfloat16,
            f"its activation is {self.activation}": self.activation not in ("silu", "swish"),
        }
        self.choose("gated delta rule", obstacles)
        if self.is_taken:  # by this path, one op of vLLM's has all that lies between the projections
            self._forward_method, self.enable_fused_gdn_spec_decode = self.forward_cuda, True

    def _forward_core_fused_norm_packed(self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        if not self.is_taken:
            return super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
        return self.run(
            recurrences.gated_delta_rule,
            (core_attn_out, mixed_qkvz, ba),
            *(self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight),
            is_interleaved=self.gqa_interleaved_layout,
            first_head=self.tp_rank * len(self.A_log) if self.disable_tp_for_ba_proj else 0,
            beta_activation="sigmoid" if self.beta_scale == 1 else "double_sigmoid",
            output_gate=self.norm.activation,
            eps=self.norm.eps,
        )


class TilegateKda(OnPools, KimiGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.choose("KDA", {})

    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if not self.is_taken:
            return super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
        return self.run(
            recurrences.kda,
            (core_attn_out[0], mixed_qkv, g1[0], beta[0], g2),
            *(self.conv1d.weight, self.A_log, self.dt_bias, self.o_norm.weight),
            gate_bound=self.gate_lower_bound,
            output_gate=self.o_norm.activation,
            eps=self.o_norm.eps,
        )


class TilegateMamba2(OnPools, MambaMixer2):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        obstacles = {
            f"its activation is {self.activation}": self.activation not in ("silu", "swish"),
            "its states are rounded stochastically": self.mamba_config.enable_stochastic_rounding,
        }
        self.choose("Mamba-2", obstacles)
        most = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.register_buffer("_single_tokens", torch.arange(most + 1, dtype=torch.int32), persistent=False)

    def batch_of(self, metadata: Any) -> Batch:
        """This metadata has the single tokens apart from the prompts, which follow them."""
        count = min(metadata.num_decodes, metadata.num_decode_tokens)
        cu_seqlens, slots = self._single_tokens[: count + 1], metadata.state_indices_tensor_d[:count, 0]
        if not metadata.num_prefills:
            return Batch(count, cu_seqlens, slots)
        prompts = metadata.state_indices_tensor_p, metadata.has_initial_states_p
        cu_seqlens = torch.cat([cu_seqlens[:-1], metadata.query_start_loc_p + count])
        return Batch(
            count + metadata.num_prefill_tokens, cu_seqlens, torch.cat([slots, prompts[0]]), *prompts
        )

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        if not self.is_taken:
            return super().conv_ssm_forward(projected_states, output)
        weights = self.conv1d.weight, self.conv1d.bias, self.A, self.D, self.dt_bias
        return self.run(recurrences.mamba2, (output, projected_states), *weights)


def replace_layers() -> None:
    QwenGatedDeltaNetAttention.register_oot(TilegateGatedDeltaRule)
    KimiGatedDeltaNetAttention.register_oot(TilegateKda)
    MambaMixer2.register_oot(TilegateMamba2)
    log_others("recurrent", lambda layer: isinstance(layer, MambaBase) and not isinstance(layer, OnPools))
