"""A model that vLLM has built and loaded, whose layers are given batches one at a time."""

import json
import tempfile
from contextlib import contextmanager
from itertools import accumulate

import torch
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

from tilegate.compat.vllm import register

PAGE_SIZE, PAGES, LONGEST = 64, 24, 320
DEVICE = torch.device(current_platform.device_type)
if current_platform.is_cpu():
    import vllm.v1.worker.cpu.shm  # noqa: F401  as vLLM's own worker does
_OPTIONS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": LONGEST,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
    "enable_prefix_caching": False,
}


def import_model(folder):
    """Here, or vLLM would start a process to look at the class. Sparse models get a GPU's class."""
    settings = json.loads((folder / "config.json").read_text())
    (name,) = settings["architectures"]
    model = DeepseekV32ForCausalLM if "index_topk" in settings else ModelRegistry.models[name]
    if not isinstance(model, type):
        model = model.load_model_cls()
    ModelRegistry.register_model(name, model)


@contextmanager
def configured(folder, rank=0, store=None, **options):
    """`store` is a file by which the ranks find each other."""
    register()
    import_model(folder)
    compilation = {"mode": 0, "custom_ops": ["none"]}  # the wheel has no native code for a CPU
    config = EngineArgs(
        str(folder), compilation_config=compilation, **_OPTIONS | options
    ).create_engine_config()
    ranks = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as own:
        distributed.init_distributed_environment(
            ranks, rank, f"file://{store or own + '/store'}", rank, "gloo"
        )
        try:
            distributed.initialize_model_parallel(ranks)
            init_workspace_manager(DEVICE)
            yield config
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextmanager
def loaded(*arguments, **options):
    with configured(*arguments, **options) as config:
        yield Served(config, get_model(vllm_config=config))


class Served:
    def __init__(self, config, model):
        self.config, self.model, self.builders = config, model, {}
        self.has_strided_pages = True

    @contextmanager
    def without_caches(self, tokens):
        with torch.inference_mode(), set_forward_context(None, self.config, tokens):
            yield

    def allocate(self, *names):
        """The layers share each page of one allocation, which is returned, and is full of NaN."""
        self.config.cache_config.block_size = PAGE_SIZE
        layers = [self.config.compilation_config.static_forward_context[name] for name in names]
        specs = [layer.get_kv_cache_config(self.config).spec for layer in layers]
        sizes = [spec.page_size_bytes for spec in specs]
        memory = torch.full((PAGES, sum(sizes) + 256), -1, dtype=torch.int8, device=DEVICE)
        for name, layer, spec, own in zip(names, layers, specs, memory.split([*sizes, 256], 1), strict=False):
            pages = (
                own.view(spec.dtype).unflatten(1, (1, PAGE_SIZE, -1))
                if hasattr(spec, "dtype")
                else own[:, None, None]
            )
            layer.bind_kv_cache(pages if self.has_strided_pages else pages.contiguous())
            self.builders[name] = layer.get_attn_backend().get_builder_cls()(
                spec, [name], self.config, DEVICE
            )
        return memory

    @contextmanager
    def step(self, spans, block_table, padding=0):
        """Each request runs its range of positions. Padding adds tokens and empty requests."""
        lengths = torch.tensor([span.stop for span in spans] + [0] * padding, dtype=torch.int32)
        starts = torch.tensor([0, *accumulate([*map(len, spans)] + [0] * padding)], dtype=torch.int32)
        table = torch.nn.functional.pad(block_table, (0, 0, 0, padding)).int()
        slots = [
            int(pages[position // PAGE_SIZE]) * PAGE_SIZE + position % PAGE_SIZE
            for span, pages in zip(spans, table, strict=False)
            for position in span
        ]
        batch = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(DEVICE),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(lengths),
            num_actual_tokens=len(slots) + padding,
            max_query_len=max(map(len, spans)),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table.to(DEVICE),
            slot_mapping=torch.tensor(slots + [-1] * padding, device=DEVICE),
            is_prefilling=torch.tensor(
                [len(span) > 1 or span.start == 0 for span in spans] + [False] * padding
            ),
        )
        metadata = {name: builder.build(0, batch) for name, builder in self.builders.items()}
        slots = dict.fromkeys(metadata, batch.slot_mapping)
        with (
            torch.inference_mode(),
            set_forward_context(metadata, self.config, len(batch.slot_mapping), slot_mapping=slots),
        ):
            yield
