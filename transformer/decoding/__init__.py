"""Decoding and scoring over token ids. `factory.create_backend` returns a `backend.Backend` for a model."""
