"""The `distri` command without an installation: `python parallel_core` in the pack's folder."""

import sys
from pathlib import Path

# The portable ComfyUI's Python never searches the current folder, so `-m` cannot find this package
# there. Python also runs a folder by its path, but then searches within it, and not beside it.
if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from parallel_core.cli.main import main

raise SystemExit(main())
