"""The config schema and its defaults, YAML parsing, and `key=value` overrides. See docs/configuration.md."""

import difflib
import io
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import pydantic
import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from transformer.errors import UserError

MAX_CONFIG_BYTES = 1_000_000
MAX_BEAM = 100
BUDGET_KEYS = ("train.max_steps", "train.max_minutes")
_MAX_REPORTED_ERRORS = 10
_VOCAB_SIZE_PER_LANGUAGE = 4000

type ConfigValues = dict[str, dict[str, Any]]  # section name -> key -> value
type ConfigSource = str | os.PathLike[str] | Mapping[str, Any]  # a YAML file, a recipe name, or the values
type Overrides = Sequence[str] | Mapping[str, Any]  # ["train.max_steps=5"], or {"train.max_steps": 5}
Fraction = Annotated[float, Field(ge=0, lt=1)]
LanguageCode = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class LanguagePair(NamedTuple):
    source_lang: str  # "" if unknown
    target_lang: str

    def __str__(self) -> str:
        return f"{self.source_lang} to {self.target_lang}"


class Section(pydantic.BaseModel):
    # defer_build builds each validator on first use, so sections that a command does not read cost no startup time.
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else []:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {cls._suggest_key(key)}")
        return {} if values is None else values  # an empty YAML section parses as None

    @classmethod
    def _suggest_key(cls, unknown_key: Any) -> str:
        """Return a hint that names the same key in a subsection, else a similar key, else all valid keys."""
        suggestions = [
            f"{name}.{unknown_key}"
            for name, field in cls.model_fields.items()
            if unknown_key in getattr(field.annotation, "model_fields", ())
        ]
        suggestions += difflib.get_close_matches(str(unknown_key), cls.model_fields, n=1)
        return f"Did you mean {suggestions[0]!r}?" if suggestions else f"Valid keys: {', '.join(cls.model_fields)}."


def _check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise ValueError("unknown text encoding. Use a Python codec name, such as utf-16 or cp1252") from None
    return name


class Corpus(Section):
    """The location of a corpus. A plain string in the YAML is shorthand for `path`."""

    path: str | None = None
    source: str | None = None
    target: str | None = None
    hub: str | None = None
    demo: Literal["train", "valid", "test"] | None = None
    monolingual: str | None = None
    source_lang: LanguageCode | None = None
    target_lang: LanguageCode | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    columns: tuple[str, str] | None = None
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0

    @model_validator(mode="after")
    def _check_single_location(self) -> Self:
        location_count = sum(map(bool, [self.path, self.source, self.hub, self.demo, self.monolingual]))
        if location_count != 1 or bool(self.source) != bool(self.target):
            raise ValueError("set exactly one of: path, both source and target, hub, or monolingual")
        if self.revision and not self.hub:
            raise ValueError("revision applies only to hub")
        if self.encoding and (self.hub or self.demo):
            raise ValueError("encoding applies only to path, to source and target, or to monolingual")
        return self

    def __str__(self) -> str:
        return self.path or self.hub or self.source or self.monolingual or f"demo {self.demo}"


def _normalize_corpus_list(value: Any) -> Any:
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    return [{"path": item} if isinstance(item, str) else item for item in items]


CorpusList = Annotated[list[Corpus], BeforeValidator(_normalize_corpus_list)]


def _select_vocab_size(values: dict[str, Any]) -> int:
    """`values` are the DataConfig fields that precede vocab_size."""
    codes = [values.get("source_lang"), values.get("target_lang")]
    codes += [code for corpus in values.get("train", []) for code in (corpus.source_lang, corpus.target_lang)]
    return _VOCAB_SIZE_PER_LANGUAGE * len(set(filter(None, codes)))


class DataConfig(Section):
    source_lang: LanguageCode
    target_lang: LanguageCode
    train: Annotated[CorpusList, Field(min_length=1)]
    valid: CorpusList = Field(default_factory=list)
    test: CorpusList = Field(default_factory=list)
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    vocab_size: Annotated[int, Field(ge=300, le=1_000_000)] = Field(default_factory=_select_vocab_size)
    max_length: Annotated[int, Field(ge=2, le=10_000)] = 256
    max_length_ratio: Annotated[float, Field(gt=1)] = 2.5
    drop_duplicates: bool = True

    def get_direction(self, corpus: Corpus) -> LanguagePair:
        return LanguagePair(corpus.source_lang or self.source_lang, corpus.target_lang or self.target_lang)

    @property
    def directions(self) -> list[LanguagePair]:
        """The distinct directions of the training corpora. The first is that of source_lang and target_lang."""
        default = LanguagePair(self.source_lang, self.target_lang)
        return list(dict.fromkeys([default, *map(self.get_direction, self.train)]))

    @model_validator(mode="after")
    def _check_directions(self) -> Self:
        if any(source_lang == target_lang for source_lang, target_lang in self.directions):
            raise ValueError(
                "source_lang and target_lang must differ. For a monolingual task, use codes such as en-old and en-new"
            )
        trained = set(map(self.get_direction, self.train))
        for direction in [self.directions[0], *map(self.get_direction, self.valid + self.test)]:
            if direction not in trained:
                raise ValueError(f"no corpus in data.train translates {direction}")
        return self


class ModelConfig(Section):
    """Arguments of `Transformer.__init__`, whose signature defines the defaults."""

    encoder_layers: Annotated[int, Field(ge=1, le=1000)] | None = None
    decoder_layers: Annotated[int, Field(ge=1, le=1000)] | None = None
    d_model: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    d_ff: PositiveInt | None = None
    dropout: Fraction | None = None
    pre_norm: bool | None = None
    activation: Literal["relu", "gelu", "silu"] | None = None
    class_name: Annotated[str, Field(min_length=1)] | None = None  # of a subclass of Transformer


class TrainConfig(Section):
    max_steps: PositiveInt | None = None
    max_minutes: PositiveFloat | None = None
    batch_tokens: PositiveInt = 2000
    micro_batch_tokens: PositiveInt = 8000
    optimizer: Literal["muon", "adam"] = "muon"
    schedule: Literal["linear", "inverse_sqrt"] = "linear"
    learning_rate: PositiveFloat | None = None
    warmup_steps: PositiveInt = 4000
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: PositiveFloat = 1e-9
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 1.0
    label_smoothing: Fraction = 0.1
    vocabulary_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    token_dropout: Fraction = 0
    consistency: Annotated[float, Field(ge=0, le=100)] = 0
    both_directions: Fraction = 0
    # A new run has other defaults for these two: see training/setup. These apply to runs that predate the keys.
    replay: Annotated[float, Field(ge=0, le=10)] = 0
    copy_augmentation: Annotated[float, Field(ge=0, le=1)] = 0
    head_start: bool = True
    init_from: Annotated[str, Field(min_length=1)] | None = None
    teacher: Annotated[str, Field(min_length=1)] | None = None
    patience: PositiveInt | None = None
    average_last: PositiveInt = 1
    save_every: PositiveInt = 500
    valid_every: PositiveInt = 1000
    max_valid_pairs: PositiveInt | None = None
    log_every: PositiveInt = 20
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = True
    enforce_eager: bool = False
    threads: PositiveInt | None = None

    @property
    def copy_count(self) -> int:
        """The number of copies of each sentence pair in a training step: 2 with R-Drop (`consistency`), else 1."""
        return 2 if self.consistency else 1

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if not (self.max_steps or self.max_minutes):
            raise ValueError("set a training budget: train.max_minutes or train.max_steps")
        return self


class DecodeConfig(Section):
    beam: Annotated[int, Field(ge=1, le=MAX_BEAM)] = 4
    batch_size: PositiveInt = 128
    length_penalty: Annotated[float, Field(ge=0, le=10)] = 1.0
    length_offset: NonNegativeFloat = 0
    prune: PositiveFloat | None = 1.5
    shortlist: bool = True
    tokenize: str | None = None
    checks: Annotated[bool, Field(exclude_if=bool)] = True  # saved only if it is false


class Config(Section):
    output: Annotated[str, Field(min_length=1)]
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    data: DataConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    train: TrainConfig
    decode: DecodeConfig = Field(default_factory=DecodeConfig)

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if self.data.tokenizer and self.train.init_from:
            raise ValueError("train.init_from keeps its model's tokenizer, so omit data.tokenizer")
        if not self.train.teacher and any(corpus.monolingual for corpus in self.data.train):
            raise ValueError("a monolingual corpus in data.train requires train.teacher, which translates it")
        return self

    def apply_defaults(self, defaults: ConfigValues) -> Self:
        """Return a copy in which `defaults` replace the schema's defaults. Explicit non-null values are kept."""
        sections = {}
        for name, section_defaults in defaults.items():
            section = getattr(self, name)
            explicit_values = section.model_dump(exclude_unset=True, exclude_none=True)
            updates = {key: value for key, value in section_defaults.items() if key not in explicit_values}
            sections[name] = section.model_copy(update=updates)
        return self.model_copy(update=sections)


def validate_section[S: Section](section_type: type[S], values: Any, origin: str) -> S:
    """Build a section from `values`, or raise a UserError, prefixed with `origin`, with one line per invalid key."""
    try:
        return section_type.model_validate(values)
    except pydantic.ValidationError as error:
        messages = []
        for details in error.errors():
            if details["type"] == "default_factory_not_called":  # a consequence of another error
                continue
            key = ".".join(map(str, details["loc"])) or "at the top level"
            value = details["input"]
            if details["type"] == "missing" or value in (None, "", []):
                messages.append(f"{key} needs a value. Set it in the YAML file, or add {key}=VALUE to the command.")
            else:
                value_suffix = f" (got {value!r})" if isinstance(value, str | int | float) else ""
                messages.append(f"{key}: {details['msg'].removeprefix('Value error, ')}{value_suffix}")
        raise UserError(f"{origin}: " + "\n  ".join(messages[:_MAX_REPORTED_ERRORS])) from None


class _StringScalarLoader(yaml.SafeLoader):
    """Loads every scalar except null as a string for the schema to convert, and rejects duplicate keys.

    YAML's implicit typing would parse `no` (Norwegian) as False, yet `1e-9` as a string.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _StringScalarLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid UTF-8 YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply to parse. A valid config has at most five levels.") from None


def parse_corpus(text: str, origin: str) -> Corpus:
    """Parse a command-line value: a path, or a YAML mapping with the keys of `Corpus`."""
    return validate_section(Corpus, _parse_yaml(text, origin) if text.startswith("{") else {"path": text}, origin)


def find_recipes() -> dict[str, Path]:
    """Return the path of each bundled recipe, by name."""
    package_directory = Path(__file__).parent
    recipe_directory = package_directory / "configs"  # in an installed wheel
    if not recipe_directory.is_dir():
        recipe_directory = package_directory.parent / "configs"  # in a source checkout
    return {path.stem: path for path in sorted(recipe_directory.glob("*.yaml"), key=lambda path: path.stem)}


def _read_config_file(name: str) -> dict[str, Any]:
    path = Path(name) if Path(name).is_file() else find_recipes().get(name)
    if path is None:
        raise UserError(f"{name!r} is neither a file nor a recipe. The recipes are {', '.join(find_recipes())}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} exceeds {MAX_CONFIG_BYTES:,} bytes. Pass a YAML config file, not a corpus.")
    values = _parse_yaml(path.read_bytes(), name)
    if not isinstance(values, dict):
        raise UserError(f"{path} must contain a YAML mapping with keys such as `data:` and `train:`.")
    return {"output": f"runs/{path.stem}"} | values


def _copy_python_value(value: Any) -> Any:
    """A deep copy with the types that YAML would give: paths become strings, and tuples lists."""
    if isinstance(value, Mapping):
        return {key: _copy_python_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_python_value(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Load a YAML file, a bundled recipe or a mapping, and apply `overrides`."""
    origin = "config" if isinstance(source, Mapping) else os.fspath(source)
    values = _copy_python_value(source) if isinstance(source, Mapping) else _read_config_file(origin)
    values.setdefault("train", {})
    if isinstance(overrides, Mapping):
        assignments: list[tuple[str, Any]] = []
        for key, value in _copy_python_value(
            overrides
        ).items():  # a section's mapping changes only the keys that it has
            is_section = key in Config.model_fields and isinstance(value, dict)
            assignments += [(f"{key}.{name}", item) for name, item in value.items()] if is_section else [(key, value)]
    else:
        assignments = [_parse_override(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    if any(key in BUDGET_KEYS for key, _ in assignments):
        assignments = [*((key, None) for key in BUDGET_KEYS), *assignments]
    for key, value in assignments:
        _set_value(values, key, value)
    return validate_section(Config, values, origin)


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = override.partition("=")
    if not separator:
        raise UserError(f"{override!r} is not a valid override. Use key=value, such as train.max_minutes=5.")
    # Only lists, mappings and null are parsed as YAML. Other values stay verbatim, so a path may contain '#' or ': '.
    is_yaml = text.startswith(("[", "{")) or text in ("null", "")
    return key, _parse_yaml(text, override) if is_yaml else text


def _set_value(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, leaf_key = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise UserError(f"Cannot set {key}: {section} is not a mapping. Override the entire value of {section}.")
    values[leaf_key] = value
