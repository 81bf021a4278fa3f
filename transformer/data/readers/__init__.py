"""One reader per corpus format. `data.corpora.open_corpus` selects among them, and checks the result."""
