"""A model's languages, in the forms in which documents declare them."""

from dataclasses import dataclass
from functools import cached_property

import babel

from transformer.text.languages import (
    format_bcp47_tag,
    identify_language,
    is_other_variant,
    matches_language,
)


@dataclass(frozen=True)
class DocumentLanguages:
    source_lang: str
    target_lang: str

    @cached_property
    def target_tag(self) -> str:
        return format_bcp47_tag(self.target_lang)

    @cached_property
    def target_locale(self) -> babel.Locale | None:
        """None if CLDR has no data for the target language."""
        try:
            return babel.Locale.parse(self.target_tag, sep="-")
        except (ValueError, babel.UnknownLocaleError):
            return None

    def is_source(self, tag: str) -> bool:
        return matches_language(tag, self.source_lang)

    def is_other_source(self, tag: str) -> bool:
        """False if either side names no single language, as "mul", "und" and "src" do not."""
        codes = {identify_language(tag), identify_language(self.source_lang)}
        return len(codes) == 2 and codes.isdisjoint({None, "mul", "und"})

    def is_target(self, tag: str) -> bool:
        """Another region matches, but another script does not. A gettext modifier, such as @formal, is ignored."""
        tag = tag.partition("@")[0]
        return matches_language(tag, self.target_lang) and not is_other_variant(
            tag, self.target_lang, ignore_region=True
        )

    def describe_target_mismatch(self, tag: str) -> str:
        return (
            f"the file has translations into {tag}, but the model translates into {self.target_lang}. "
            f"Use a model for {tag}, or a file without translations"
        )
