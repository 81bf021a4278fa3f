"""The README.md of a Marian export, with the Hugging Face Hub's YAML front matter."""

from collections.abc import Mapping
from typing import Any

import yaml

from transformer.inspection.summary import describe_summary, format_rows
from transformer.text.languages import identify_language

_ARCHITECTURE_KEYS = ("vocab_size", "encoder_layers", "decoder_layers", "d_model", "num_heads", "d_ff", "activation")
_OMITTED_ROWS = ("Shortlist", "Decoding")
# Text from the model's files occurs only in code blocks, never at the start of a line, so it cannot become markup.
_TEMPLATE = """\
---
{front_matter}---

# Translation model

An encoder-decoder Transformer, exported by the `transformer` toolkit as a `MarianMTModel`.

```text
{facts}
```

## Usage

```python
from transformers import MarianMTModel, MarianTokenizer


def translate_sentences(model_path, sentences{tag_parameter}):
    tokenizer, model = MarianTokenizer.from_pretrained(model_path), MarianMTModel.from_pretrained(model_path)
    inputs = tokenizer({sources}, return_tensors="pt", padding=True)
    return tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
```

## Limits

The export has the network and the vocabulary, without the toolkit's sentence segmentation, placeholder protection and
output checks. Split text into sentences first. Scores were measured with that text processing, so yours can differ.
"""


def render_model_card(summary: Mapping[str, Any]) -> str:
    """`summary` is a result of `summarize_model`."""
    tags = summary["language_tags"]
    labels = [*(label for direction in summary["directions"] for label in direction), *(x.strip("<>") for x in tags)]
    # The Hub rejects a language that is not an ISO 639 code.
    codes = [code for code in dict.fromkeys(map(identify_language, labels)) if code not in (None, "und")]
    front_matter = {"library_name": "transformers", "pipeline_tag": "translation", "tags": ["translation", "marian"]}
    rows = describe_summary({**summary, "architecture": {x: summary["architecture"][x] for x in _ARCHITECTURE_KEYS}})
    return _TEMPLATE.format(
        front_matter=yaml.safe_dump(({"language": codes} if codes else {}) | front_matter, sort_keys=False),
        facts=format_rows({label: text for label, text in rows.items() if label not in _OMITTED_ROWS}),
        tag_parameter=f", language_tag={summary['language_tag'] or tags[0]!r}" if tags else "",
        sources="[language_tag + sentence for sentence in sentences]" if tags else "sentences",
    )
