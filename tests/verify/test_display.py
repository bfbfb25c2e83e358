import base64
import random
import re
from xml.etree import ElementTree

import moco_nb as mn
from moco_nb.notebook import style
from tests.verify import models


def svg_of(report):
    return base64.b64decode(re.search('base64,([^"]+)', report._repr_html_())[1]).decode()


def test_the_picture_shows_the_fault_and_is_the_same_each_time():
    graph = models.attention()
    broken, name, _ = models.with_wrong_axis(graph, random.Random(0))
    reports = [mn.compare(graph, models.as_file(broken), per_node=True) for _ in range(2)]
    svg = svg_of(reports[0])
    assert svg == svg_of(reports[1])
    dots = [dot.get("fill") for dot in ElementTree.fromstring(svg).findall(".//{*}circle")]
    assert len(dots) == len(reports[0].nodes)
    assert (dots[0], dots.count(style.RED), dots[-1]) == (style.GREEN, 1, style.AMBER)
    assert name in svg


def test_only_the_terminal_shows_the_digits_of_rounding():
    report = mn.convert(models.attention(), to="onnx").verify()
    assert re.search(r"error \d(\.\d)?e-[67]", str(report))
    assert "error < 1e-5" in repr(report)
    assert "error &lt; 1e-5" in svg_of(report)
    assert report.table().error[0] == report.outputs[0].error > 0


def test_names_stay_text():
    name = "=<script>\x1b[2J"
    b = mn.Builder()
    graph = b.graph({name: b.tanh(b.input("x", "float32", [4]))}, name)
    report = mn.convert(graph, to="onnx").verify(per_node=True)
    assert report.ok
    assert "\x1b" not in str(report)
    assert "<script" not in report._repr_html_() + svg_of(report)
    ElementTree.fromstring(svg_of(report))
    assert not report.table().node[0].startswith("=")
