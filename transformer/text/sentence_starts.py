"""Word bigrams that are almost always sentence-initial, such as "It is".

Segmentation uses them to detect a sentence boundary that has no final punctuation.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

_BIGRAM = re.compile(r"[^\W\d_]+ [^\W\d_]+")
_BIGRAM_AFTER_WORD = re.compile(rf"(?<=[^\W\d_]) (?=[^\Wa-z\d_])(?=({_BIGRAM.pattern}))")
_MIN_OCCURRENCES = 3
_MAX_SENTENCE_STARTS = 2000
_MIN_INITIAL_RATIO = 20  # of sentence-initial to sentence-internal occurrences


def find_capitalized_bigrams(text: str) -> Iterator[tuple[int, str]]:
    """Yield (offset, bigram) for each capitalized bigram that follows a word with no punctuation in between."""
    return ((match.end(), match[1]) for match in _BIGRAM_AFTER_WORD.finditer(text) if match[1][0].isupper())


def learn_sentence_starts(sentences: Sequence[str]) -> list[str]:
    """Return the sentence-initial bigrams of `sentences`, most frequent first."""
    initial_counts = Counter(match[0] for match in map(_BIGRAM.match, sentences) if match and match[0][0].isupper())
    internal_counts = Counter(bigram for sentence in sentences for _, bigram in find_capitalized_bigrams(sentence))
    frequent_bigrams = initial_counts.most_common(_MAX_SENTENCE_STARTS)  # before unigrams can count toward the limit
    # "Tom is" may be mostly sentence-initial, but a proper noun can occur at any position. So unigram counts are added,
    # and the first word must also reach _MIN_INITIAL_RATIO.
    for counts in (initial_counts, internal_counts):
        for bigram, count in list(counts.items()):
            counts[bigram.partition(" ")[0]] += count

    def is_sentence_initial(ngram: str) -> bool:
        return initial_counts[ngram] >= _MIN_INITIAL_RATIO * internal_counts[ngram]

    return [
        bigram
        for bigram, count in frequent_bigrams
        if count >= _MIN_OCCURRENCES and is_sentence_initial(bigram) and is_sentence_initial(bigram.partition(" ")[0])
    ]
