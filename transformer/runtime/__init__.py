"""Process-wide settings, and tensor helpers that training and decoding share."""
