"""An English-German corpus from a small grammar, with gender, case and verb-final clauses."""

import random
from functools import cache
from typing import NamedTuple


class Noun(NamedTuple):
    english: str
    german: str
    gender: int  # indexes the tables below: masculine, feminine, neuter


def _nouns(text: str) -> list[Noun]:
    entries = (entry.split() for entry in text.split(","))
    return [Noun(english, german, ["der", "die", "das"].index(article)) for english, article, german in entries]


ANIMATE = _nouns(
    "man der Mann, dog der Hund, teacher der Lehrer, bird der Vogel, baker der Bäcker, king der König,"
    "woman die Frau, cat die Katze, cow die Kuh, sister die Schwester, mouse die Maus, queen die Königin,"
    "child das Kind, girl das Mädchen, horse das Pferd, sheep das Schaf, rabbit das Kaninchen"
)
THINGS = _nouns(
    "ball der Ball, hat der Hut, key der Schlüssel, letter der Brief, flower die Blume, bag die Tasche,"
    "lamp die Lampe, bottle die Flasche, book das Buch, car das Auto, picture das Bild, bicycle das Fahrrad"
)
PLACES = _nouns(
    "tree der Baum, tower der Turm, school die Schule, church die Kirche, house das Haus, castle das Schloss"
)
ADJECTIVES = [
    ("small", "klein"), ("big", "groß"), ("old", "alt"), ("beautiful", "schön"),
    ("black", "schwarz"), ("white", "weiß"), ("red", "rot"), ("brown", "braun"),
]  # fmt: skip
PREPOSITIONS = [("behind", "hinter"), ("beside", "neben"), ("in front of", "vor")]  # all take the dative
CONJUNCTIONS = [("because", "weil"), ("although", "obwohl"), ("while", "während"), ("when", "wenn")]
# Each verb with its objects: their case, and the nouns that can fill them.
VERBS: list[tuple[str, str, list[tuple[str, list[Noun]]]]] = [
    ("sleeps", "schläft", []),
    ("runs", "läuft", []),
    ("sings", "singt", []),
    ("waits", "wartet", []),
    ("sees", "sieht", [("accusative", ANIMATE + THINGS)]),
    ("finds", "findet", [("accusative", ANIMATE + THINGS)]),
    ("buys", "kauft", [("accusative", THINGS)]),
    ("carries", "trägt", [("accusative", THINGS)]),
    ("helps", "hilft", [("dative", ANIMATE)]),
    ("follows", "folgt", [("dative", ANIMATE)]),
    ("gives", "gibt", [("dative", ANIMATE), ("accusative", THINGS)]),
    ("shows", "zeigt", [("dative", ANIMATE), ("accusative", THINGS)]),
]
# The German article and adjective ending, for each gender.
DECLENSION = {
    ("the", "nominative"): [("der", "e"), ("die", "e"), ("das", "e")],
    ("the", "accusative"): [("den", "en"), ("die", "e"), ("das", "e")],
    ("the", "dative"): [("dem", "en"), ("der", "en"), ("dem", "en")],
    ("a", "nominative"): [("ein", "er"), ("eine", "e"), ("ein", "es")],
    ("a", "accusative"): [("einen", "en"), ("eine", "e"), ("ein", "es")],
    ("a", "dative"): [("einem", "en"), ("einer", "en"), ("einem", "en")],
}
SPLITS = {"test": slice(0, 200), "valid": slice(200, 400), "train": slice(400, 20_400)}


def _noun_phrase(rng: random.Random, case: str, nouns: list[Noun]) -> tuple[str, str]:
    noun, article = rng.choice(nouns), rng.choice(["the", "a"])
    german_article, ending = DECLENSION[article, case][noun.gender]
    english, german = noun.english, noun.german
    if rng.random() < 0.4:
        adjective, stem = rng.choice(ADJECTIVES)
        english, german = f"{adjective} {english}", f"{stem}{ending} {german}"
    if article == "a" and english[0] in "aeiou":
        article = "an"
    return f"{article} {english}", f"{german_article} {german}"


def _clause(rng: random.Random, verb_last: bool) -> tuple[str, str]:
    english_verb, german_verb, objects = rng.choice(VERBS)
    phrases = [_noun_phrase(rng, case, nouns) for case, nouns in [("nominative", ANIMATE), *objects]]
    if rng.random() < 0.3:
        preposition, place = rng.choice(PREPOSITIONS), _noun_phrase(rng, "dative", PLACES)
        phrases += [preposition, place]
    english, german = ([phrase[side] for phrase in phrases] for side in (0, 1))
    english.insert(1, english_verb)
    german.insert(len(german) if verb_last else 1, german_verb)
    return " ".join(english), " ".join(german)


@cache
def _distinct_pairs() -> list[tuple[str, str]]:
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < SPLITS["train"].stop:
        english, german = _clause(rng, verb_last=False)
        if rng.random() < 0.5:
            conjunction, clause = rng.choice(CONJUNCTIONS), _clause(rng, verb_last=True)
            english, german = f"{english} {conjunction[0]} {clause[0]}", f"{german}, {conjunction[1]} {clause[1]}"
        pairs[f"{english[0].upper()}{english[1:]}."] = f"{german[0].upper()}{german[1:]}."
    return rng.sample(list(pairs.items()), len(pairs))


def generate_demo_pairs(split: str) -> list[tuple[str, str]]:
    """(English, German) pairs. No sentence is in two splits."""
    return _distinct_pairs()[SPLITS[split]]
