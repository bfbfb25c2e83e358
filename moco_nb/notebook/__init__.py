"""Pictures, tables and explorers. The compiler reaches them only as `displays.views().NAME`.

Each view is imported from its module on first use, so a picture loads neither pandas nor widgets.
"""

from importlib import import_module
from typing import Any

_VIEWS = {
    "overview": ("overview_of",),
    "picture": ("default_picture", "show"),
    "rows": ("table_text",),
    "tables": ("table", "summary", "passes", "trace", "damage", "report_table"),
    "memory_view": ("memory",),
    "profile_view": ("profile",),
    "report_picture": ("report_html",),
    "explorer.widgets": ("GraphExplorer", "ResultExplorer"),
    "explorer.assets": ("explorer_page",),
}


def __getattr__(name: str) -> Any:
    for module, names in _VIEWS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
