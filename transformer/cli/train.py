"""The train command."""

from typing import Annotated

from typer import Argument


def train_model(
    config: Annotated[str, Argument(help="A YAML config file, or a recipe name: demo, multi30k, small, base...")],
    overrides: Annotated[
        list[str] | None, Argument(help="Config overrides as key=value, such as train.max_minutes=5.")
    ] = None,
) -> None:
    """Train a model. Rerun the same command to resume."""
    from transformer.api.training import train

    train(config, overrides or ())
