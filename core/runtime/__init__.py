"""What a cached call runs. Nothing here knows the tracer."""
