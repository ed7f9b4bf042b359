import os
import sys
from pathlib import Path

# A project on PYTHONPATH may have its own `policies` or `accounts` package, which must not shadow
# ours.
if os.environ.get("PYTHONPATH"):
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
