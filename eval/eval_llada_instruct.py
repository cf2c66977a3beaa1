"""The Rainbow Padding authors' entry point: `python main.py eval`, with the chat template on by default.

Their adapters are tuned on chats. For plain prompts, add `--apply_chat_template false`.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder first on the path, where its files would hide libraries of the same name.
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    if (here.parent / "main.py").exists():  # a clone, which need not be installed
        sys.path.insert(0, str(here.parent))

    from rainbow_padding.cli import main

    main(["eval", "--apply_chat_template=true", *sys.argv[1:]])
