from moco_nb import notebook
from moco_nb.notebook.graph_diff import diff as diff


def check(*arguments, **keywords):
    from moco_nb.notebook import tables

    return tables.check(*arguments, **keywords)


def __getattr__(name):
    return getattr(notebook, name)
