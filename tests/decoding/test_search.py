from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_random_network
from transformer.config import DecodeConfig
from transformer.decoding.cache import CachedDecoder
from transformer.decoding.onnx.decoder import OnnxDecoder
from transformer.decoding.onnx.model import OnnxModel
from transformer.decoding.search import IncrementalDecoder, Sampling, beam_search
from transformer.decoding.topk import select_candidates

BOS_ID, EOS_ID, BANNED_IDS = 2, 3, [0, 1, 2]
VOCABULARY = SimpleNamespace(bos_id=BOS_ID, eos_id=EOS_ID, banned_ids=BANNED_IDS)


def compute_next_logits(network, source, prefix):
    return network(torch.tensor([source]), torch.tensor([prefix]))[0, -1]


def compute_next_log_probs(network, source, prefix):
    logits = compute_next_logits(network, source, prefix)
    return logits.index_fill(0, torch.tensor(BANNED_IDS), -torch.inf).log_softmax(0)


def create_onnx_decoder(network, sources, beam, max_steps):
    return OnnxDecoder(OnnxModel(network, int8=False), 1, sources, beam)


parametrize_decoders = pytest.mark.parametrize("create_decoder", [CachedDecoder, create_onnx_decoder])


def run_reference_search(network, source, max_length, beam, alpha, offset, prune):
    """Beam search for one sentence, on Python lists and without a KV cache. Returns (score, tokens), best first."""
    active, finished = [(0.0, [])], []

    def normalize_score(score, length):
        return score / ((offset + length) / (offset + 1)) ** alpha

    while active and len(finished) < beam:
        candidates = []
        for score, tokens in active:
            for token, log_prob in enumerate(compute_next_log_probs(network, source, [BOS_ID, *tokens]).tolist()):
                can_extend = token not in BANNED_IDS and len(tokens) < max_length
                is_allowed = len(tokens) > 0 if token == EOS_ID else can_extend
                if is_allowed:
                    candidates.append((score + log_prob, [*tokens, token]))
        candidates.sort(reverse=True)
        if prune:
            candidates = [(score, tokens) for score, tokens in candidates if score >= candidates[0][0] - prune]
        for score, tokens in candidates[:beam]:
            if tokens[-1] == EOS_ID:
                finished.append((normalize_score(score, len(tokens)), tokens[:-1]))
        active = [(score, tokens) for score, tokens in candidates if tokens[-1] != EOS_ID][:beam]
        if prune and finished:
            threshold, _ = max(finished)
            active = [(score, ids) for score, ids in active if normalize_score(score, len(ids) + 2) >= threshold]
        if prune:  # hypothesis recombination
            suffixes = [tokens[-2:] for _, tokens in active]
            active = [active[i] for i, suffix in enumerate(suffixes) if suffix not in suffixes[:i]]
    return sorted(finished, reverse=True)


@pytest.mark.parametrize(
    ("beam", "alpha", "offset", "prune"),
    [
        (1, 1, 0, None),
        (2, 0, 0, None),
        (4, 0.6, 5, None),
        (5, 1, 0, None),
        (12, 1, 0, None),
        (4, 1, 0, 0.7),
        (4, 0.6, 5, 3),
    ],
)
@pytest.mark.parametrize("vocab_size", [9, 131, 260])
@torch.inference_mode()
def test_beam_search_matches_reference_implementation(beam, alpha, offset, prune, vocab_size):
    network = make_random_network(vocab_size, decoder_layers=1).double()
    # Make the end token probable, so that sentences finish at different steps.
    most_probable_id = compute_next_log_probs(network, [4, EOS_ID], [BOS_ID]).argmax()
    network.embedding.weight[EOS_ID] = 0.9 * network.embedding.weight[most_probable_id]
    sources = [[*torch.randint(4, vocab_size, (length,)).tolist(), EOS_ID] for length in (1, 6, 3, 2, 5)]
    max_lengths = [4, 2, 7, 1, 6]
    config = DecodeConfig(beam=beam, length_penalty=alpha, length_offset=offset, prune=prune)
    results = beam_search(CachedDecoder(network, sources, beam, 8), max_lengths, config, VOCABULARY)
    for source, max_length, actual in zip(sources, max_lengths, results, strict=True):
        expected = run_reference_search(network, source, max_length, beam, alpha, offset, prune)
        expected_scores, expected_tokens = map(list, zip(*expected, strict=True))
        assert [hypothesis.tokens for hypothesis in actual] == expected_tokens
        assert [hypothesis.score for hypothesis in actual] == pytest.approx(expected_scores, abs=1e-4)
        assert [hypothesis.hit_limit for hypothesis in actual] == [len(ids) == max_length for ids in expected_tokens]


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("beam", [1, 3])
@parametrize_decoders
@torch.no_grad()
def test_decode_step_matches_teacher_forcing_after_beam_reordering_and_batch_compaction(create_decoder, pre_norm, beam):
    network = make_random_network(pre_norm=pre_norm)
    sources = [[5, 6, 7, 8, EOS_ID], [9, EOS_ID], [10, 11, EOS_ID], [12, 13, 14, EOS_ID]]
    decoder = create_decoder(network, sources, beam, max_steps=20)
    prefixes = [[[] for _ in range(beam)] for _ in sources]
    kept_rows_by_step = {1: [0, 3, 2], 17: [2]}
    for step in range(20):
        tokens = torch.randint(4, 40, (len(sources), beam))
        active_mask = torch.rand(tokens.shape).add(torch.eye(beam)[0]) > 0.4  # beam 0 is always active
        logit_rows = iter(torch.as_tensor(decoder.decode_step(tokens.numpy(), active_mask.numpy())))
        for row, beam_index in active_mask.nonzero().tolist():
            prefix = prefixes[row][beam_index] = [*prefixes[row][beam_index], int(tokens[row, beam_index])]
            torch.testing.assert_close(next(logit_rows), compute_next_logits(network, sources[row], prefix))
        parents = active_mask.float().multinomial(beam, replacement=True)
        decoder.reorder_beams(parents.numpy())
        prefixes = [[prefixes[row][parent] for parent in parents[row].tolist()] for row in range(len(sources))]
        if kept_rows := kept_rows_by_step.get(step):
            decoder.compact_batch(np.array(kept_rows))
            sources, prefixes = [sources[row] for row in kept_rows], [prefixes[row] for row in kept_rows]


@pytest.mark.parametrize("temperature", [1, 0.5])
@torch.inference_mode()
def test_sample_frequencies_match_model_distribution(temperature):
    network, source, sample_count = make_random_network(9), [5, EOS_ID], 4000
    decoder = CachedDecoder(network, [source] * sample_count, 1, 2)
    sampling = Sampling(torch.rand(sample_count, 2).numpy(), temperature)
    results = beam_search(decoder, [1] * sample_count, DecodeConfig(beam=1), VOCABULARY, sampling)
    token_counts = Counter(hypothesis.tokens[0] for (hypothesis,) in results)
    expected = (compute_next_log_probs(network, source, [BOS_ID])[4:] / temperature).softmax(0).tolist()
    assert [token_counts[token] / sample_count for token in range(4, 9)] == pytest.approx(expected, abs=0.025)


@given(st.integers(1, 20), st.integers(2, 700) | st.integers(8190, 8400), st.integers(0, 300))
def test_select_candidates_matches_torch_topk(beam, vocab_size, boosted_count):
    """Only the first beam + 1 candidates must be the global top-k, because a hypothesis contributes no more tokens."""
    log_probs, scores = torch.randn(3, beam, vocab_size), torch.randn(3, beam)
    # Concentrate the top-k in one block of columns, or in the remainder after the last block.
    log_probs[:, :, max(0, vocab_size - boosted_count) :] += 2
    scores[:, 1:][torch.rand(3, beam - 1) < 0.3] = -torch.inf
    active_mask, total_scores = scores.isfinite(), log_probs + scores[:, :, None]
    candidates = select_candidates(log_probs[active_mask], active_mask.numpy(), scores.numpy())
    actual_scores, parents, tokens = map(torch.from_numpy, candidates)
    k, candidate_count = (beam + 1, 2 * beam) if beam > 1 else (1, 1)  # greedy search needs only the argmax
    topk_by_hypothesis = total_scores.topk(min(k, vocab_size)).values
    assert torch.equal(actual_scores, topk_by_hypothesis.flatten(1).topk(candidate_count).values)
    assert torch.equal(actual_scores[:, :k], total_scores.flatten(1).topk(k).values)
    assert torch.equal(actual_scores, total_scores[torch.arange(3)[:, None], parents, tokens])


@pytest.mark.parametrize("vocab_size", [50, 8192, 8300])
def test_select_candidates_returns_the_only_finite_token_once(vocab_size):
    log_probs = torch.full((1, vocab_size), -torch.inf).index_fill(1, torch.tensor(EOS_ID), -1)
    scores = np.array([[0, -np.inf, -np.inf, -np.inf]], np.float32)
    candidate_scores, _, tokens = select_candidates(log_probs, scores == 0, scores)
    assert tokens[candidate_scores > -np.inf].tolist() == [EOS_ID]


@parametrize_decoders
@pytest.mark.parametrize("beam", [1, 3])
@torch.inference_mode()
def test_scored_false_skips_only_the_scores_of_greedy_search(create_decoder, beam):
    network, sources, max_lengths = make_random_network(9), [[5, 6, 7, 3], [8, 3], [4] * 9 + [3]], [7, 3, 6]
    decoder, config = create_decoder(network, sources, beam, 8), DecodeConfig(beam=beam, prune=None)
    results = beam_search(decoder, max_lengths, config, VOCABULARY, scored=False)
    for source, max_length, (best, *_) in zip(sources, max_lengths, results, strict=True):
        expected = run_reference_search(network, source, max_length, beam, alpha=1, offset=0, prune=None)
        expected_score, expected_tokens = expected[0]
        assert best.tokens == expected_tokens
        assert best.score == pytest.approx(expected_score if beam > 1 else np.nan, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("convert_logits", [torch.Tensor.numpy, torch.Tensor.bfloat16, torch.Tensor.half])
@pytest.mark.parametrize(
    ("beam", "use_sampling", "need_scores"),
    [(1, False, False), (1, True, False), (1, True, True), (4, False, True), (20, False, True)],
)
def test_search_on_numpy_or_half_precision_logits_matches_fp32(convert_logits, beam, use_sampling, need_scores):
    # (previous token, next token). The values are exactly representable in bf16 and fp16.
    bigram_logits = (torch.randn(40, 40) * 32).round() / 16
    sampling = Sampling(torch.rand(3, 10).numpy(), 1) if use_sampling else None

    def run_search(convert_logits):
        class BigramDecoder(IncrementalDecoder):
            def decode_step(self, tokens, active_mask):
                return convert_logits(bigram_logits[tokens[active_mask]])

        results = beam_search(BigramDecoder(), [9, 2, 5], DecodeConfig(beam=beam), VOCABULARY, sampling, need_scores)
        return [
            [(hypothesis.tokens, hypothesis.score if need_scores else None) for hypothesis in hypotheses]
            for hypotheses in results
        ]

    assert run_search(convert_logits) == run_search(torch.Tensor.float)
