"""Outside state: guarded reads, logged writes, and the code that checks and replays them."""
