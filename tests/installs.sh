#!/usr/bin/env bash
# Installs the last commit as a wheel, an sdist and a git URL, beside a vendor's torch, Triton and
# NumPy. Each must leave those alone, and run the demo and both frameworks outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

"${PYTHON:-python3}" -m venv env
export PATH=$work/env/bin:$PATH
pip install "${TORCH:-torch}" "numpy==1.26.*" triton build
# A vendor's Triton goes by another name.
for info in env/lib/*/site-packages/triton-*.dist-info; do
    sed -i 's/^Name: triton$/Name: pytorch-triton/' "$info/METADATA"
    mv "$info" "${info/triton-/pytorch_triton-}"
done
vendors() { PIP_QUIET=0 pip list --format freeze | grep -iE '^(torch|numpy|triton|pytorch.triton)=='; }
before=$(vendors)

git clone --quiet "$root" source
python -m build --outdir dist source >/dev/null
mv source/examples .
rm -rf source

pip install dist/*.whl
[ "$(vendors)" = "$before" ]
python -c "import nimble_moe; nimble_moe.Dispatcher"  # with no framework and no W&B
pip install megatron-core==0.16.1 deepspeed==0.20.3
before=$(vendors)

train() { torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node 2 "$@" --steps 3 2>&1; }
expect() { local wanted=$1; shift; "$@" >log 2>&1 && grep -q "$wanted" log || { cat log; exit 1; }; }
for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
    pip uninstall --yes nimble-moe
    pip install "$source"
    [ "$(vendors)" = "$before" ]
    expect "The same in pictures" nimble-moe demo --tokens 64
    expect "nimble-moe: dedup mode" train examples/megatron_train.py --moe-dispatcher nimble
    expect "nimble-moe: dedup mode" train examples/deepspeed_classic.py
    echo "$source: the demo and both examples ran, beside" $before
done
