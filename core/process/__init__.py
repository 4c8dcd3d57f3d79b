"""What a capture shares with the rest of the process: signals, warnings, the collector, and forks."""
