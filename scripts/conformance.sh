#!/usr/bin/env bash
# conformance.sh FOLDER: runs the public model suites in FOLDER/suites with FOLDER/tools.
set -uo pipefail
shared=$1
failed=0
while read -r suite target share flags; do
  python -B "$shared/tools/conformance.py" "$shared/suites/$suite" --to "$target" \
    --at-least "$share" $flags </dev/null || failed=1
done <<END
tf-models tflite 100
tf-models onnx 100
tf-ops tflite 90
tf-ops onnx 92
reports tflite 100
reports onnx 100
onnx-models tflite 100
onnx-models onnx 100
onnx-ops tflite 96
onnx-ops onnx 97
tflite-models tflite 100
tflite-models onnx 100
tflite-ops onnx 95
keras tflite 100
END
exit $failed
