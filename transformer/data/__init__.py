"""The data pipeline: corpus readers, cleaning, the token cache, batch sampling and corpus statistics."""
