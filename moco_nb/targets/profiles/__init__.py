"""One module for each runtime, which defines its `PROFILE`."""
