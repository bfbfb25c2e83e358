"""Every Canonical op, for rules to match on. `help(ops.Conv)` describes one."""

# ruff: noqa: F403
from moco_nb.canonical.attention import *
from moco_nb.canonical.blocks import *
from moco_nb.canonical.control import *
from moco_nb.canonical.curves import *
from moco_nb.canonical.draws import *
from moco_nb.canonical.elementwise import *
from moco_nb.canonical.functions import *
from moco_nb.canonical.indexing import *
from moco_nb.canonical.linear import *
from moco_nb.canonical.movement import *
from moco_nb.canonical.normalization import *
from moco_nb.canonical.quantization import *
from moco_nb.canonical.recurrent import *
from moco_nb.canonical.reductions import *
from moco_nb.canonical.reshaping import *
from moco_nb.canonical.resize import *
from moco_nb.canonical.window_layers import *
from moco_nb.ir import Op

__all__ = [name for name, value in list(globals().items()) if isinstance(value, Op)]


def __dir__() -> list[str]:
    return __all__
