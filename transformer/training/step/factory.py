"""Selects the precision, the attention kernel, the micro-batch size and the `TrainStep` implementation for a device."""

import logging
import math

import torch
from torch.utils._triton import has_triton

from transformer.config import Config, TrainConfig
from transformer.data.token_store import TokenStore
from transformer.errors import UserError
from transformer.model import Transformer
from transformer.runtime.allocator import configure_malloc
from transformer.runtime.devices import (
    DTYPES,
    get_free_memory,
    has_bf16,
    has_flash_attention,
    is_ampere_or_newer,
)
from transformer.runtime.distributed import DistributedContext
from transformer.runtime.threads import get_worker_count
from transformer.storage import TranslationModel
from transformer.training.step.collate import PackedCollator, StepCollator, UniformStepCollator
from transformer.training.step.cuda_graph import CudaGraphStep
from transformer.training.step.dropout import install_cpu_dropout
from transformer.training.step.eager import EagerStep
from transformer.training.step.protocol import TrainStep
from transformer.training.step.threaded import ThreadedStep

logger = logging.getLogger(__name__)

_MAX_THREADED_D_MODEL = 256  # a wider model's matmuls are large enough for intra-op parallelism
# A shorter run would not recover the minute or two that compilation takes. The FLOPs take a fast GPU about ten minutes.
_MIN_MINUTES_TO_COMPILE, _MIN_FLOPS_TO_COMPILE = 10, 1e17
# Gradients, optimizer state, and the copies that checking a graph or validating makes, in multiples of the weights.
_WEIGHT_COPY_COUNT = 8
_ACTIVATION_MEMORY_FRACTION = 0.6  # of the rest; the remainder is for logits, padding, fragmentation and validation
_MIN_MICRO_BATCH_TOKENS = 500


def _select_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    if precision == "bf16" and device.type == "cuda" and not is_ampere_or_newer(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"train.precision=bf16 requires compute capability 8.0; {device} has {major}.{minor}. Use fp16 or auto."
        )
    return DTYPES[precision]


def supports_graph_step(device: torch.device, dtype: torch.dtype, d_k: int) -> bool:
    """Only flash attention takes sentence boundaries as data. The shapes of the other kernel depend on them."""
    return has_flash_attention(device) and dtype != torch.float32 and d_k % 8 == 0 and d_k <= 256


def count_activation_bytes(network: Transformer) -> int:
    """What mixed precision with flash attention saves for the backward pass, per source and target token."""
    d_model, d_ff = network.d_model, network.arguments["d_ff"]
    # Half precision takes 2 bytes, a dropout mask 1, and LayerNorm's input 4.
    attention_bytes = (2 * 7 + 1 + 4) * d_model  # the inputs of the four projections, and q, k and v
    feed_forward_bytes = (2 + 1 + 4) * d_model + 2 * d_ff * (1 if network.arguments["activation"] == "relu" else 2)
    encoder_layers, decoder_layers = len(network.encoder.layers), len(network.decoder.layers)
    return (encoder_layers + decoder_layers) * (attention_bytes + feed_forward_bytes) + decoder_layers * attention_bytes


def _fit_micro_batch_tokens(network: Transformer, device: torch.device) -> int:
    weight_bytes = sum(parameter.nbytes for parameter in network.parameters())
    available_bytes = _ACTIVATION_MEMORY_FRACTION * (get_free_memory(device) - _WEIGHT_COPY_COUNT * weight_bytes)
    return max(_MIN_MICRO_BATCH_TOKENS, int(available_bytes / count_activation_bytes(network)))


def _should_compile(network: Transformer, config: TrainConfig, world_size: int) -> bool:
    """Unless the config sets train.compile, only a long run is compiled."""
    token_count = (config.max_steps or math.inf) * config.batch_tokens * config.copy_count / world_size
    flops = 6 * token_count * sum(parameter.numel() for parameter in network.parameters())
    is_long_run = flops >= _MIN_FLOPS_TO_COMPILE and (config.max_minutes or math.inf) >= _MIN_MINUTES_TO_COMPILE
    if not is_long_run and "compile" not in config.model_fields_set:
        return False
    if config.compile and not has_triton():
        logger.info("Training without compilation: train.compile=true requires Triton, which is unavailable.")
        return False
    return config.compile


def create_train_step(
    model: TranslationModel, config: Config, corpus: TokenStore, context: DistributedContext
) -> tuple[StepCollator, TrainStep]:
    """Moves the network to the device and prepares it for training, in place.

    Returns the step, and a collator with the same attention kernel and worker count.
    """
    device, dtype, train = context.device, _select_dtype(config.train.precision, context.device), config.train
    network = model.network.to(device).train()
    head_count = network.arguments["num_heads"]
    if supports_graph_step(device, dtype, network.d_model // head_count):
        updates: dict[str, float] = {"vocabulary_share": 1.0}  # sampling would vary the shapes, to save little time
        if "micro_batch_tokens" not in train.model_fields_set:
            updates["micro_batch_tokens"] = _fit_micro_batch_tokens(network, device)
        train = train.model_copy(update=updates)
        packed_collator = PackedCollator(model.tokenizer, head_count, varlen_max_length=config.data.max_length + 1)
        step = CudaGraphStep(network, train, dtype, context, _should_compile(network, train, context.world_size))
        return UniformStepCollator(packed_collator, train, config.seed, corpus, context, max_worker_count=1), step

    if device.type == "cpu":
        configure_malloc()
        install_cpu_dropout(network)
    can_use_workers = context.world_size == 1 and network.d_model <= _MAX_THREADED_D_MODEL
    worker_count = get_worker_count(device) if can_use_workers else 1
    packed_collator = PackedCollator(model.tokenizer, head_count)
    collator = StepCollator(packed_collator, train, config.seed, corpus, context, worker_count)
    return collator, (ThreadedStep if worker_count > 1 else EagerStep)(network, train, dtype, context)
