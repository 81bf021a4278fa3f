"""Examples of protected spans, for the tests of `find_spans` and of the translation pipeline."""

SPANS = [
    "https://example.com/red-house?id=42",
    "https://en.wikipedia.org/wiki/Cat_(animal)",
    "www.Example.org/a.b",
    "example.com",
    "first.last+tag@mail.example.org",
    "{user}",
    "{0:.2f}",
    "{{ count }}",
    "%{name}",
    "${HOME}",
    "%s",
    "%(name)s",
    "%1$d",
    "<b>",
    "</b>",
    '<a href="x. Y>z">',
    "<br/>",
    "&copy;",
    "`ls -l`",
    "👩‍🔬",
]

# The fuzzing alphabet: fragments of the patterns in transformer/text and in sentencex, and words in several scripts.
FRAGMENTS = [
    *"()[]{}<>\"'`%$#&@|\\/.,;:!?-+_=*~ \t\n",
    *"aAXI1ßéΣİ’“”„«»‹›…—•「」《》（）。、！।؟",
    *"\x00\x01\x02\x1b\xa0\u0301\u0323\u200b\u200d\u2581\u3000\ufe0f\ud800",
    *["https://", "www.", "mailto:", "a.com", "a.de/", ".com", ".txt", "a@", "a.", "https://www.a.com/p,"],
    *["{{", "}}", "{a,", "{a}", "{ ", "{%", "%}", "${", "%s", "%1", "%(", "%AB", "%FILE%", "$ab", "`a`"],
    *["<a ", "<b>", "</b>", "<p>", "<1>", "<code>", "</code>", "<script>", "</script>", "<style>", "<!--", "-->"],
    *["<?", "<!doctype", "](", "![", "[1]", "[x] ", "&amp;", "&nbsp;", "&#", "&quot;", "\x1b[", " | ", "😀", "→"],
    *[". ", ", ", " - ", "...", "1. ", "1.2", "a) ", "iv. ", "Mr. ", "U.S.", "a'a", "dog ", "The dog ", "DOG ", "SS"],
    *["猫", "猫です。", "Да. ", "Да", "ναι; ", "نعم ", "हाँ", "แมว", "고양이 "],
]
