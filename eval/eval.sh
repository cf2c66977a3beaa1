#!/bin/sh
# Score a run on the Rainbow Padding paper's benchmarks:  sh eval/eval.sh [RUN] [FLAGS]
# Without RUN it takes the newest run under model/, or else the published adapter. --help lists the flags.
set -eu

root=$(CDPATH='' cd -P -- "$(dirname -- "$0")/.." && pwd)

if [ -n "${PYTHON:-}" ]; then
    python=$PYTHON
elif [ -x "$root/.venv/bin/python" ]; then
    python=$root/.venv/bin/python
else
    python=$(command -v python || command -v python3) || python=python3
fi
if ! command -v "$python" >/dev/null; then
    echo "Error: $python was not found. Run make in the repository, or set PYTHON." >&2
    exit 2
fi

case ${1:--} in
    -*) ;;
    *) set -- --lora_path "$@" ;;
esac

if [ -f "$root/main.py" ]; then
    exec "$python" "$root/main.py" eval-paper "$@"
fi
exec "$python" -m rainbow_padding eval-paper "$@"
