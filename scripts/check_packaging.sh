#!/usr/bin/env bash
# check_packaging.sh [PYTHON ...]: installs the wheel, the sdist and a git URL of HEAD outside the
# checkout, and runs the main job and the displays, first without TensorFlow and then beside it.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" clone
uv build --quiet --out-dir dist clone

main_job='
import importlib.resources, moco_nb as mn
from moco_nb import examples
assert (importlib.resources.files(mn) / "py.typed").is_file()
result = mn.convert(examples.digits())
assert result.verify().ok and mn.convert(result, "onnx").verify().ok
assert "image/svg+xml" in result._repr_html_() and len(result.graph.table())
assert "render" in str(result.explore()._esm) and "render" in str(result.graph.explore()._esm)
'
beside_tensorflow='
live = tf.function(lambda x: tf.nn.relu(x - 1), input_signature=[tf.TensorSpec([None, 3])])
assert mn.convert(live).verify().ok
'
for python in "${@:-python3}"; do
  for package in dist/*.whl dist/*.tar.gz "git+file://$scratch/clone"; do
    uv venv --quiet --clear --python "$python" venv
    uv pip install --quiet --python venv "$package"
    venv/bin/python -c "$main_job"
    venv/bin/moco-nb --version
    echo "ok: $(venv/bin/python --version), ${package##*/}"
  done
  uv pip install --quiet --python venv "$(echo dist/*.whl)[tensorflow]"
  venv/bin/python -c "import tensorflow as tf$main_job$beside_tensorflow"
  venv/bin/python -c "${main_job}import tensorflow as tf$beside_tensorflow"
  echo "ok: $(venv/bin/python --version), beside TensorFlow in either order"
done
