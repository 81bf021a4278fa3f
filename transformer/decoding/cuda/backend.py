"""Sizes batches for the GPU, and keeps a search for each shape. Scores and attention weights are computed eagerly."""

from collections.abc import Iterator
from threading import Lock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from transformer.decoding.backend import Hypothesis, SearchOptions
from transformer.decoding.batching import draw_uniforms
from transformer.decoding.cache import CachedDecoder
from transformer.decoding.cuda.beams import BeamState, trace_hypotheses
from transformer.decoding.cuda.decoder import SearchShape, StaticDecoder
from transformer.decoding.cuda.output_layer import OutputLayer
from transformer.decoding.cuda.search import StaticSearch
from transformer.decoding.eager import EagerBackend
from transformer.decoding.padding import get_bucket_length
from transformer.model import Transformer
from transformer.runtime.cuda_graphs import GraphRunner
from transformer.runtime.devices import get_free_memory
from transformer.runtime.tensors import round_up
from transformer.storage import TranslationModel
from transformer.text.tokenizer import Tokenizer

_TOKENS_PER_BATCH_SIZE_UNIT = 256  # the default batch_size then gives 32,768 source tokens
_MEMORY_FRACTION = 0.25  # of the free memory, for one batch; graphs and their checks take up to as much again
_BYTES_PER_LOGIT = 12  # the logits, the log-probabilities and temporaries
MAX_SHAPE_COUNT = 64
_ATTENTION_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN would build a plan for each shape


@torch.no_grad()
def _create_empty_cache(network: Transformer, tokenizer: Tokenizer) -> Tensor:
    """(layers, 2, 0 slots, d_model). An edited decoder may call its layers more than once, so the calls are counted."""
    probe = CachedDecoder(network, [[tokenizer.eos_id]], beam=1, max_steps=1)
    probe.read([tokenizer.bos_id])
    return network.embedding.weight.new_empty(len(probe.self_cache.kv_by_layer), 2, 0, network.d_model)


def _allocate_cache(cache: Tensor, slot_count: int) -> Tensor:
    """An uninitialized tensor like `cache`: (layers, 2, slot_count, d_model)."""
    return cache.new_empty(len(cache), 2, slot_count, cache.size(3))


class CudaBackend(EagerBackend):
    def __init__(self, model: TranslationModel, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype)
        tokenizer = model.tokenizer
        self.output_layers = [OutputLayer(x.generator, x.embedding.weight, tokenizer.banned_ids) for x in self.networks]
        # For each network, the memory that all shapes share: (layers, 2, slots, d_model).
        self.caches = [_create_empty_cache(network, tokenizer) for network in self.networks]
        self.max_batch_bytes = _MEMORY_FRACTION * get_free_memory(device)
        self.searches: dict[tuple[SearchShape, str], StaticSearch] = {}
        self.runner, self.lock = GraphRunner(device, "Decoding"), Lock()

    def _count_batch_bytes(self, shape: SearchShape) -> int:
        slot_bytes = sum(len(cache) * 2 * cache.size(3) * cache.element_size() for cache in self.caches)
        logit_count = shape.sentence_count * shape.beam * len(self.output_layers[0].bias)
        return shape.count_cache_slots() * slot_bytes + logit_count * _BYTES_PER_LOGIT

    def _plan_batches(
        self, sources: list[list[int]], options: SearchOptions
    ) -> Iterator[tuple[SearchShape, list[int]]]:
        """Each batch's shape and source indices, longest first. Sentence counts are powers of two."""
        order, start = sorted(range(len(sources)), key=lambda index: -len(sources[index])), 0
        while start < len(order):
            source_length = get_bucket_length(len(sources[order[start]]) + 1)
            step_count = round_up(options.get_length_limit(source_length - 1) + 1, 16)
            shape = SearchShape(1, source_length, step_count, options.beam)
            max_count = min(
                options.batch_size * _TOKENS_PER_BATCH_SIZE_UNIT // source_length,
                int(self.max_batch_bytes / self._count_batch_bytes(shape)),
                2 * (len(order) - start) - 1,
            )
            sentence_count = 2 ** (max(1, max_count).bit_length() - 1)
            yield shape._replace(sentence_count=sentence_count), order[start : start + sentence_count]
            start += sentence_count

    def _delete_searches(self) -> None:
        self.runner.delete_graphs()
        self.searches.clear()

    def _reserve_cache_slots(self, slot_count: int) -> None:
        if slot_count > self.caches[0].size(2):
            self._delete_searches()
            self.caches = [_allocate_cache(cache, 0) for cache in self.caches]  # frees the old memory first
            self.caches = [_allocate_cache(cache, slot_count) for cache in self.caches]

    def _get_search(self, shape: SearchShape, options: SearchOptions) -> StaticSearch:
        """The seed is an input of the graphs, and the options that are excluded have no effect on them."""
        excluded_keys = {"seed", "batch_size", "need_scores", "max_length", "shortlist", "tokenize"}
        key = shape, options.model_dump_json(exclude=excluded_keys) + str(options.seed is None)
        if key not in self.searches:
            if len(self.searches) == MAX_SHAPE_COUNT:
                self._delete_searches()
            tokenizer = self.model.tokenizer
            decoders = [
                StaticDecoder(network, shape, cache[:, :, : shape.count_cache_slots()])
                for network, cache in zip(self.networks, self.caches, strict=True)
            ]
            beams = BeamState(shape, options, tokenizer, len(tokenizer), self.device)
            self.searches[key] = StaticSearch(decoders, self.output_layers, beams, self.runner)
        return self.searches[key]

    def search_batch(self, sources: list[list[int]], options: SearchOptions) -> list[list[Hypothesis]]:
        batches, tokenizer = list(self._plan_batches(sources, options)), self.model.tokenizer
        max_slot_count = max((shape.count_cache_slots() for shape, _ in batches), default=0)
        results: dict[int, list[Hypothesis]] = {}
        for shape, indices in batches:
            limits = [options.get_length_limit(len(sources[index])) for index in indices]
            batch = [[*sources[index], tokenizer.eos_id] for index in indices]
            uniforms = None if options.seed is None else draw_uniforms(options.seed, batch, max(limits) + 1)
            # Not inference mode: graphs share state with the random number generator, which training also updates.
            with self.lock, torch.inference_mode(False), torch.no_grad(), sdpa_kernel(_ATTENTION_KERNELS):
                self._reserve_cache_slots(max_slot_count)
                records = self._get_search(shape, options).search_batch(batch, limits, uniforms)
            results.update(zip(indices, trace_hypotheses(records, limits, len(tokenizer)), strict=True))
        return [results[index] for index in range(len(sources))]
