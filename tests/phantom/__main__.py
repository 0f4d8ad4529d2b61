"""`python -m tests.phantom COMMAND...` runs a command on the phantom."""

import os
import subprocess
import sys
from pathlib import Path

from tests import phantom

# So that the command, and FlashInfer's ninja, are those of this Python.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
if missing := phantom.what_is_missing():
    print(f"The phantom needs {missing}, so this runs without it.", file=sys.stderr)
    sys.exit(subprocess.call(sys.argv[1:]))
with phantom.new_devices() as variables:
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables))
