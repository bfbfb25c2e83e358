"""The views as a user meets them in JupyterLab."""

from pathlib import Path

from nbformat.v4 import new_code_cell, new_output
from playwright.sync_api import expect

from tests.notebook.graphs import MARKUP, loop, named

SETUP = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import moco_nb as mn, moco_nb.examples
from tests.notebook import graphs
"""


def card(scope, text):
    return scope.locator(".moco-canvas [data-id]", has_text=text).first


def test_saved_pictures_show_in_an_untrusted_notebook(lab, page):
    html = loop()._repr_html_() + named(MARKUP)._repr_html_()
    canary = "<svg id='canary'></svg>"  # only a trusted notebook keeps this
    output = new_output("display_data", {"text/html": html + canary})
    lab.open(page, "untrusted", [new_code_cell("graph", outputs=[output])])
    images = page.locator(".jp-OutputArea img")
    expect(images).to_have_count(4)
    assert page.locator("#canary").count() == 0
    expect(images.nth(2)).to_be_hidden()
    page.get_by_text("loop/body: 3 nodes").click()
    expect(images.nth(2)).to_be_visible()
    assert all(images.evaluate_all("images => images.map(image => image.naturalWidth > 100)"))
    assert MARKUP in images.last.get_attribute("alt")


def test_graph_explorer(lab, page):
    code = SETUP + "explorer = graphs.residual(20).explore(); explorer"
    lab.run(page, "graph", code)
    inspector, current = page.locator(".moco-inspector"), page.locator(".moco-row.moco-current")

    card(page, "block_1").click()
    page.locator(".moco-canvas [data-id]", has_text="weights").click()
    expect(inspector).to_contain_text("net/block_1/conv")
    expect(inspector).to_contain_text("strides")
    expect(inspector.locator(".moco-histogram i")).to_have_count(41)
    expect(current).to_contain_text("net/block_1/conv")
    assert lab.evaluate(page, "explorer.selected, explorer.node.op") == "('net/block_1/conv', Conv)"

    card(page, "− block_1").click()
    expect(page.locator(".moco-halo")).to_have_count(0)

    page.locator(".moco input[type=search]").press_sequentially("block_17 add")
    expect(page.locator(".moco-row")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(inspector.locator(".moco-name")).to_have_text("net/block_17/add")
    expect(page.locator(".moco-halo")).to_be_in_viewport()
    assert page.locator(".jp-Notebook .jp-Cell").count() == 1  # no key was taken for a shortcut

    page.locator(".moco input[type=search]").fill("")
    lab.evaluate(page, "setattr(explorer, 'selected', 'net/block_9/relu')")
    expect(current).to_contain_text("net/block_9/relu")
    expect(card(page, "− block_9")).to_be_in_viewport()

    page_color = "element => getComputedStyle(element).backgroundColor"
    light = page.locator(".moco").evaluate(page_color)
    lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator(".moco")).not_to_have_css("background-color", light)


def test_result_explorer(lab, page):
    code = SETUP + "explorer = mn.convert(mn.examples.digits()).explore(); explorer"
    lab.run(page, "result", code)
    bar, canvases = page.locator(".moco-bar"), page.locator(".moco-canvas")
    expect(bar).to_contain_text("whole stage")

    page.locator(".moco-menu button", has_text="fold_into_layers").first.click()
    expect(bar).to_contain_text("whole pass")
    page.get_by_label("Next", exact=True).click()
    expect(bar).to_contain_text("rewrite 1 of")
    expect(canvases.first).to_contain_text("removed")
    expect(canvases.last).to_contain_text("changed")
    assert lab.evaluate(page, "len(explorer.before.nodes) - len(explorer.after.nodes)") == "1"

    canvases.first.locator("[data-id]", has_text="24×3×3×1").click()
    expect(page.locator(".moco-following")).to_contain_text("conv1/Conv2D")
    expect(canvases.last.locator(".moco-halo")).to_have_count(1)
    onwards = page.get_by_label("Its next rewrite")
    while onwards.is_enabled():
        position = bar.text_content()
        onwards.click()
        expect(bar).not_to_have_text(position)
    expect(canvases.last.locator("g:has(> .moco-halo)")).to_contain_text("CONV_2DRELU")
    assert lab.evaluate(page, "explorer.selected") == "'conv1/Conv2D'"

    lab.evaluate(page, "explorer.go('simplified')")
    expect(bar.locator(".moco-title")).to_have_text("simplified")
    expect(bar).to_contain_text("whole stage")


def test_both_explorers_switch_between_signatures(lab, page):
    code = (
        SETUP + "model = graphs.two_signatures(); explorer = model.explore(); display(explorer)\n"
    )
    code += "steps = mn.convert({**model.signatures, 'unfused': graphs.unfused()}).explore(); steps"
    lab.run(page, "signatures", code)
    graph, steps = page.locator(".moco").first, page.locator(".moco-steps")
    expect(graph.locator(".moco-inspector")).to_contain_text("by 'encode', 'classify'")

    graph.get_by_title("Signature").select_option("classify")
    card(graph, "Softmax").click()
    expect(graph.locator(".moco-op")).to_have_text("Softmax")
    assert lab.evaluate(page, "explorer.signature, explorer.selected") == "('classify', 'softmax')"
    lab.evaluate(page, "setattr(explorer, 'selected', 'tanh')")
    expect(graph.locator(".moco-op")).to_have_text("Tanh")
    expect(graph.get_by_title("Signature")).to_have_value("encode")

    steps.get_by_title("Signature").select_option("unfused")
    steps.locator(".moco-menu button", has_text="fold_into_layers").click()
    expect(steps.locator(".moco-decisions")).to_contain_text("'layer' has other users")
    expect(card(steps, "Mul")).to_contain_text("declined")
    card(steps, "Dense").click()
    expect(steps.locator(".moco-decisions")).to_contain_text("decisions about this node")


def test_markup_in_names_stays_text_in_both_explorers(lab, page):
    code = SETUP + "graph = graphs.named(graphs.MARKUP)\n"
    code += "display(graph.explore()); steps = mn.convert(graph).explore()\n"
    code += "steps.selected = graphs.MARKUP; steps"
    lab.run(page, "markup", code)
    expect(page.locator(".moco-following")).to_contain_text(MARKUP)
    page.locator(".moco-row", has_text="Dense").click()
    expect(page.locator(".moco-name")).to_have_text(MARKUP)
    expect(page.locator(".moco-canvas").first).to_contain_text(MARKUP)
    assert page.locator(".moco img").count() == 0
