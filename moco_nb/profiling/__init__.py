"""Times each operator of a file in its own runtime, in a child process.

- `measuring` chooses the inputs, and starts the child;
- `in_litert`, `in_onnxruntime` and `in_onert` run there, and each gives a `records.Recording`;
- `matching` pairs the file's operators with the nodes of a graph.
"""
