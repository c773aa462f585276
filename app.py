"""The entry point of a Hugging Face Space. In a checkout, `python app.py` also opens the app."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "core"))  # a Space never installs the project

ZERO_GPU = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
if ZERO_GPU:
    # `spaces` deletes the weight files that match this pattern once it has packed them. The CPU backend needs them.
    os.environ.setdefault("ZEROGPU_MMAP_AUTOPRUNE_PATTERN", os.devnull + "/nothing")
    import spaces  # noqa: F401 (must come before anything starts CUDA)

from foolscope.ui.zerogpu import launch_space  # noqa: E402

launch_space(zero_gpu=ZERO_GPU).block_thread()
