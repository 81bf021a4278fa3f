"""Evaluation metrics, test sets and attention plots."""
