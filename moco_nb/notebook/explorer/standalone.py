"""The graph explorer as one HTML file that needs no kernel and no network."""

from __future__ import annotations

import json
from html import escape

from moco_nb.errors import printable
from moco_nb.ir import Graph, Model
from moco_nb.notebook.explorer import assets
from moco_nb.notebook.explorer.inspector import Json
from moco_nb.notebook.explorer.pane import Pane, heading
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
    overview = overview_of(shown)
    data = [
        {"key": printable(key), **_answers(Pane(Outline(graph).top), heading(overview, key))}
        for key, graph in graphs_of(shown).items()
    ]
    return _PAGE.format(
        title=escape(overview.title),
        style=assets.style_sheet(),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=assets.script("graph", "standalone"),
    )


def _answers(pane: Pane, header: Json) -> Json:
    scenes, details = {}, {}
    for id_, item in enumerate(progress(pane.items[1:], "Drawing"), 1):
        if item.children:
            scenes[id_] = pane.scene(id_)
        if item.kind != "group":
            details[id_] = pane.details(id_)
    return {"index": header | pane.index(), "scene": scenes, "details": details}
