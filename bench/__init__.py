"""Speed (`python -m bench.run`) and coverage (`python -m bench.coverage`), measured from a checkout."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

sys.path.append(str(ROOT / "tests"))  # For the oracle, the scenarios and the five models.
os.environ["HF_HUB_OFFLINE"] = "1"  # Some configs would fetch the config of a backbone.
