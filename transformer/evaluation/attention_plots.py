"""Attention plots: a grid of heatmaps, or an interactive HTML page."""

import json
import logging
import warnings
from importlib import resources
from pathlib import Path

from transformer import files
from transformer.errors import UserError
from transformer.translation.attention_maps import AttentionMap

logger = logging.getLogger(__name__)

TITLES = {"encoder": "Encoder self-attention", "decoder": "Masked decoder self-attention", "cross": "Cross-attention"}
_FALLBACK_FONTS = ["Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "Microsoft YaHei", "Arial Unicode MS", "Noto Sans"]
_INCHES_PER_PIECE = 0.17
_MAX_PIXELS = 40e6


def save_attention_plot(
    maps: dict[str, AttentionMap], path: Path, kind: str | None, layer: int | None, head: int | None
) -> None:
    """Plot `maps`, each with weights of shape (layers, heads, queries, keys), in the format given by `path`'s suffix.

    `kind`, `layer` and `head` select a subset, and None selects all. `layer` and `head` are 1-based.
    """
    suffix = path.suffix.lower()
    if suffix == ".html":
        if kind or layer or head:
            raise UserError(
                "An .html page includes every kind, layer and head. "
                "Omit --kind, --layer and --head, or use a .png, .svg or .pdf output."
            )
        files.write_text(path, _render_html(maps))
    elif suffix in (".png", ".svg", ".pdf"):
        selected_maps = {name: attention_map for name, attention_map in maps.items() if kind in (None, name)}
        _save_heatmaps(selected_maps, path, layer, head)
    else:
        raise UserError(f"{path} must end in .png, .svg, .pdf or .html.")


def _render_html(maps: dict[str, AttentionMap]) -> str:
    data = [
        {
            "title": TITLES[kind],
            "queries": attention_map.queries,
            "keys": attention_map.keys,
            "permille": (attention_map.weights * 1000).round().int().tolist(),
        }
        for kind, attention_map in reversed(maps.items())
    ]
    # Escaping '<' prevents a sentence from closing the <script> element. The page renders it only via textContent.
    escaped_json = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = resources.files("transformer.evaluation").joinpath("attention.html").read_text(encoding="utf-8")
    return template.replace("ATTENTION_DATA", escaped_json)


def _select_indices(dimension: str, number: int | None, count: int, description: str) -> list[int]:
    """Return the 0-based index of the 1-based layer or head `number`, or all `count` indices if it is None."""
    if number and number > count:
        raise UserError(f"--{dimension} {number} is out of range: the maximum for {description} is {count}.")
    return [number - 1] if number else list(range(count))


def _save_heatmaps(maps: dict[str, AttentionMap], path: Path, layer: int | None, head: int | None) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager

    layer_indices = {
        kind: _select_indices("layer", layer, attention_map.weights.size(0), f"{kind} attention")
        for kind, attention_map in maps.items()
    }
    head_count = next(iter(maps.values())).weights.size(1)
    head_indices = _select_indices("head", head, head_count, "this model")
    heights = [
        len(layer_indices[kind]) * (len(attention_map.queries) * _INCHES_PER_PIECE + 0.35) + 1.4
        for kind, attention_map in maps.items()
    ]
    max_key_count = max(len(attention_map.keys) for attention_map in maps.values())
    width = len(head_indices) * (max_key_count * _INCHES_PER_PIECE + 0.15) + 1.4
    fonts = ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in fontManager.get_font_names())]
    # Do not parse "$" in a label as mathtext. Keep SVG text as text, so that the viewer renders it with its own fonts.
    rc_params = {
        "font.family": fonts,
        "font.size": 8,
        "text.parse_math": False,
        "text.usetex": False,
        "svg.fonttype": "none",
    }

    with (
        matplotlib.rc_context(rc_params),  # type: ignore[arg-type]
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("always")
        figure = Figure(figsize=(width, sum(heights)), layout="constrained")
        subfigures = figure.subfigures(len(maps), squeeze=False, height_ratios=heights)[:, 0]
        for subfigure, (kind, attention_map) in zip(subfigures, maps.items(), strict=True):
            subfigure.suptitle(f"{TITLES[kind]} (rows: queries, columns: keys)", fontsize=10)
            grid = subfigure.subplots(len(layer_indices[kind]), len(head_indices), squeeze=False)
            for row, layer_index in zip(grid, layer_indices[kind], strict=True):
                for axes, head_index in zip(row, head_indices, strict=True):
                    weights = attention_map.weights[layer_index, head_index]
                    axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
                    axes.set(title=f"layer {layer_index + 1}, head {head_index + 1}", xticks=[], yticks=[])
                row[0].set_yticks(range(len(attention_map.queries)), attention_map.queries)
            for axes in grid[-1]:
                axes.set_xticks(range(len(attention_map.keys)), attention_map.keys, rotation=90)
        with files.write_atomically(path) as temporary_path:
            dpi = min(130, (_MAX_PIXELS / width / sum(heights)) ** 0.5)
            figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=dpi)
    if path.suffix.lower() != ".svg" and any("missing from" in str(warning.message) for warning in caught_warnings):
        logger.warning(
            "Some glyphs are missing from the installed fonts. Use .html or .svg, or install a font such as "
            f"Noto Sans CJK and delete matplotlib's font cache in {matplotlib.get_cachedir()}."
        )
