"""The graph explorer as one HTML file that needs no kernel and no network."""

from __future__ import annotations

import json
from html import escape

from moco_nb.errors import printable
from moco_nb.ir import Graph, Model
from moco_nb.notebook.explorer import assets
from moco_nb.notebook.explorer.pane import Json, Pane, heading
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import overview_of
from moco_nb.notebook.signatures import graphs_of
from moco_nb.progress import progress

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';
  script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}body{{margin:0}}body>.moco{{height:100vh;border:0;border-radius:0}}</style>
<body>
<script type="application/json" id="data">{data}</script>
<script type="module">{script}
mountPage(JSON.parse(document.getElementById("data").textContent));
</script>
</html>
"""


def explorer_page(shown: Graph | Model) -> str:
    """The HTML, which holds every answer that the viewer could ask a kernel for."""
    overview, signatures = overview_of(shown), []
    for key, graph in graphs_of(shown).items():
        pane = Pane(Outline(graph).top)
        answers: Json = {"index": heading(overview, key) | pane.index(), "scene": {}, "details": {}}
        for id_, item in enumerate(progress(pane.items[1:], "Drawing"), 1):
            if item.children:
                answers["scene"][id_] = pane.scene(id_)
            if item.kind != "group":
                answers["details"][id_] = pane.details(id_)
        signatures.append({"key": printable(key), **answers})
    data = json.dumps(signatures, separators=(",", ":")).replace("<", "\\u003c")
    style, script = assets.style_sheet(), assets.script("graph", "standalone")
    return _PAGE.format(title=escape(overview.title), style=style, data=data, script=script)
