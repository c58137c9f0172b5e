"""The engine, fact by fact."""
