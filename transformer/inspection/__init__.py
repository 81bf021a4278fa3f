"""Facts about a saved model, for `transformer info` and for model cards."""
