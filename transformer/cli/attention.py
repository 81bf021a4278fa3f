"""The attention command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer.cli.options import MODEL_HELP, TargetLangOption


class AttentionKind(StrEnum):
    encoder = "encoder"
    decoder = "decoder"
    cross = "cross"


def plot_attention(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    text: Annotated[str, Argument(help="One source sentence.")],
    output: Annotated[Path, Option(help="A .png, .svg or .pdf plot, or an interactive .html page.")],
    translation: Annotated[str | None, Option(help="The target sentence. [default: the model's output]")] = None,
    kind: Annotated[AttentionKind | None, Option(help="Plot only this kind of attention (not for .html).")] = None,
    layer: Annotated[int | None, Option(min=1, help="Plot only this layer (not for .html).")] = None,
    head: Annotated[int | None, Option(min=1, help="Plot only this head (not for .html).")] = None,
    target_lang: TargetLangOption = None,
) -> None:
    """Plot the attention weights for one sentence."""
    from transformer.evaluation.attention_plots import save_attention_plot
    from transformer.translation.translator import Translator

    attention_maps = Translator.load(model, "fp32", "cpu", target_lang=target_lang).attention(text, translation)
    save_attention_plot(attention_maps, output, kind, layer, head)
