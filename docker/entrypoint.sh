#!/bin/sh
# `serve [flags]` starts the server. Anything else is a command: a lone argument is read by the shell.
set -eu

if [ -z "${TMPDIR:-}" ] && [ ! -w /tmp ]; then
    echo "/tmp is read-only, so downloads and caches go to /dev/shm, which is small. Mount a volume at /tmp." >&2
    export TMPDIR=/dev/shm
fi
scratch=${TMPDIR:-/tmp}

# Libraries ask for the name and the home of the user, and an arbitrary uid has neither.
if ! getent passwd "$(id -u)" >/dev/null; then
    export USER="${USER:-rollserve}"
    [ "${HOME:-/}" != / ] || export HOME="$scratch"
fi

# Caches go to /tmp, which is where SageMaker has its large disk. A hub cache mounted in its usual place is still used.
[ ! -d "${HOME:-}/.cache/huggingface" ] || export HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}"
export XDG_CACHE_HOME="${XDG_CACHE_HOME:-$scratch/.cache}"
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$XDG_CACHE_HOME/triton}"

[ "${1:-serve}" != serve ] || exec rollserve "${@:-serve}"
[ $# -gt 1 ] || exec sh -c "$1"
exec "$@"
