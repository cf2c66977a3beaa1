"""The Rainbow Padding authors' entry point: `python main.py eval`, with their prompts by default.

Their adapters are tuned on chats of two messages, so the chat template is on and few-shot examples share the
question's turn. `--apply_chat_template false` and `--fewshot_as_multiturn true` choose otherwise.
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
    from rainbow_padding.eval.harness.settings import AUTHORS_SWITCH

    main(["eval", AUTHORS_SWITCH, *sys.argv[1:]])
