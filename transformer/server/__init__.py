"""An HTTP server for LibreTranslate's API. It requires the `server` extra. See docs/server.md."""
