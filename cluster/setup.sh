#!/usr/bin/env bash
# Installs Ray and the newest wheel from dist/ on this node, in an environment of their own.
set -euo pipefail
cd ~/coded-exec

wheel=$(ls -t dist/coded_exec-*.whl 2>/dev/null | head -n 1) || {
    echo "dist/ holds no wheel. Build one with: pip wheel --no-deps -w dist ." >&2
    exit 1
}
[ -x venv/bin/pip ] || python3 -m venv venv
venv/bin/pip install --quiet -r cluster/requirements.txt "$wheel[workloads]"
# pip would keep an older build that has the same version.
venv/bin/pip install --quiet --force-reinstall --no-deps "$wheel"

# `ray exec` and `ray down` find the environment through ~/.bashrc.
line='[ ! -f ~/coded-exec/cluster/env.sh ] || . ~/coded-exec/cluster/env.sh'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
