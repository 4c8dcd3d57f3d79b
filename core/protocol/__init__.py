"""Python's object protocol, written once over Variables."""
