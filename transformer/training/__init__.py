"""Training. `trainer.train` is the entry point, and `step/` holds the optimization step."""
