"""One optimization step: collation on the host, then forward, backward and update on the device."""
