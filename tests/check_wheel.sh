#!/bin/sh
# Build the wheel, install it without extras outside the checkout, and run the main commands there.
set -eu
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m build --wheel --outdir "$scratch" . >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
cd "$scratch"
"$python" -m venv env
env/bin/pip install -q --no-compile ./*.whl
export XDG_CACHE_HOME="$scratch/cache" PATH="$scratch/env/bin:$PATH"

demo=$(python -c 'from tracelens.demo import demo_path; print(demo_path())')
tracelens --version
tracelens demo | grep -q "exposed communication"
tracelens summary "$demo" --json | grep -q '"SimpleFSDP"'
tracelens recommend "$demo" --plan plan.json | grep -q "Bucket and overlap by an exact plan"
tracelens report "$demo" -o report.html
tracelens estimate --model llama3.1-8b --gpus 8 | grep -q GiB
tracelens crosscheck "$demo" 2>&1 | grep -q "pip install"
test -s plan.json -a -s report.html
python - "$demo" <<'PYTHON'
import asyncio, sys
from tracelens.tui.app import TracelensApp

async def visit():
    async with TracelensApp([sys.argv[1]]).run_test() as pilot:
        for key in "123456789":
            await pilot.app.workers.wait_for_complete()
            await pilot.press(key)

asyncio.run(visit())
PYTHON
echo "The wheel works."
