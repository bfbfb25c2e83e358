from moco_nb.notebook.ipython_extension import load, unload  # noqa: F401
