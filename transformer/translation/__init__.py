"""From text to translated text, over a decoding backend."""
