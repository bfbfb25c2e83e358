"""GraphDef text for small models."""


def placeholder(name, shape=None, dtype="DT_FLOAT"):
    dims = (
        "unknown_rank: true" if shape is None else " ".join(f"dim {{ size: {n} }}" for n in shape)
    )
    attrs = f'attr {{ key: "dtype" value {{ type: {dtype} }} }}'
    attrs += f' attr {{ key: "shape" value {{ shape {{ {dims} }} }} }}'
    return f'node {{ name: "{name}" op: "Placeholder" {attrs} }}\n'


def node(name, op, *inputs, attrs=""):
    listed = " ".join(f'input: "{source}"' for source in inputs)
    typed = 'attr { key: "T" value { type: DT_FLOAT } }'
    return f'node {{ name: "{name}" op: "{op}" {listed} {typed} {attrs} }}\n'


TWO_INPUTS = (
    placeholder("x", [-1, 3])
    + placeholder("größe", [3])
    + node("sum", "AddV2", "x", "größe")
    + node("y", "Relu", "sum")
)
CUSTOM = (
    placeholder("x", [1, 2])
    + node("mine", "MyOp", "x", attrs='attr { key: "level" value { i: 7 } }')
    + node("y", "Relu", "mine")
)
INFO = "# ends\ninput, x:0, TF_FLOAT, [1, 2]\n\noutput,y:0,TF_FLOAT,[ 1,2 ]  # last\n"
CONF = """# types
custom_op { name: "mine" op: "MyOp"
  attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "output_shape" value { shape { dim { size: 1 } dim { size: 2 } } } } }
"""
