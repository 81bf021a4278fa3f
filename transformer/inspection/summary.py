"""A model's shape, languages, training record and decoding defaults, as JSON values and as text."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from transformer.inspection.provenance import read_provenance
from transformer.storage import TranslationModel


def summarize_model(model: TranslationModel, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the keys that docs/pretrained.md lists. `path` is where `model` was opened, and is not in the result."""
    info = model.info
    return {
        "architecture": model.network.arguments,
        "parameter_count": sum(parameter.numel() for parameter in model.network.parameters()),
        "source_lang": info.source_lang,
        "target_lang": info.target_lang,
        "directions": info.directions or [(info.source_lang, info.target_lang)],
        "language_tags": sorted(model.tokenizer.language_tags),
        "language_tag": info.language_tag,
        **asdict(read_provenance(path)),
        "shortlist": model.shortlist is not None,
        "max_source_length": info.max_source_length,
        "decode": dict(info.decode),
    }


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in settings.items())


def describe_summary(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each fact by its label. Facts that were not recorded are omitted."""
    rows = {"Languages": ", ".join(f"{source} to {target}" for source, target in summary["directions"])}
    if summary["language_tags"]:
        default = f" (default {summary['language_tag']})" if summary["language_tag"] else ""
        rows["Language tags"] = " ".join(summary["language_tags"]) + default
    rows["Parameters"] = f"{summary['parameter_count']:,}"
    rows["Architecture"] = _format_settings(summary["architecture"])
    if summary["step"] is not None:
        rows["Step"] = f"{summary['step']:,}" + (f" of {summary['run_steps']:,}" if summary["run_steps"] else "")
    if None not in (summary["valid_bleu"], summary["valid_loss"]):
        rows["Validation"] = f"BLEU {summary['valid_bleu']:.2f} (greedy search), loss {summary['valid_loss']:.3f}"
    rows["Shortlist"] = "yes" if summary["shortlist"] else "no"
    rows["Decoding"] = _format_settings(summary["decode"] | {"max_source_length": summary["max_source_length"]})
    if summary["version"]:
        rows["Saved by"] = f"transformer {summary['version']}"
    return rows


def format_rows(rows: Mapping[str, str]) -> str:
    """One line per row. A model's files can hold any text, so line breaks and control characters are escaped."""
    label_width = max(map(len, rows))
    lines = (f"{label:{label_width}}  {text}" for label, text in rows.items())
    return "\n".join("".join(x if x.isprintable() else ascii(x)[1:-1] for x in line) for line in lines)
