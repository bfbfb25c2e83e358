"""The graph explorer as one HTML file that needs no kernel and no network."""

from __future__ import annotations

import json
from html import escape

from moco_nb.ir import Graph
from moco_nb.notebook.explorer import assets
from moco_nb.notebook.explorer.sheet import Sheet
from moco_nb.notebook.outline import Outline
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
const data = JSON.parse(document.getElementById("data").textContent);
mountGraph(document.body, data.index, async (kind, id) => data[kind][id], () => {{}});
</script>
</html>
"""


def explorer_page(graph: Graph) -> str:
    outline = Outline(graph)
    sheet = Sheet(outline, outline.root.children, {})
    index, scenes, details = sheet.index(), {}, {}
    for id_, item in enumerate(progress(sheet.items[1:], "Drawing"), 1):
        if item.children:
            scenes[id_] = sheet.scene(id_)
        if item.kind != "group":
            details[id_] = sheet.details(id_)
    data = json.dumps({"index": index, "scene": scenes, "details": details}, separators=(",", ":"))
    return _PAGE.format(
        title=escape(index["title"]),
        style=assets.style_sheet(),
        data=data.replace("<", "\\u003c"),
        script=assets.script("graph"),
    )
