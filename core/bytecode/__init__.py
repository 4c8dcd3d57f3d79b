"""Decoding and running CPython bytecode. Handlers move values; `protocol` gives them meaning."""
