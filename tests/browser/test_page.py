"""The self-contained explorer that `moco-nb show -o graph.html` writes."""

from itertools import combinations

from playwright.sync_api import expect

import moco_nb as mn
from moco_nb import examples, notebook
from moco_nb.cli import main
from tests.notebook import graphs
from tests.notebook.graphs import MARKUP


def visit(page, folder, graph):
    path = folder / "graph.html"
    path.write_bytes(notebook.explorer_page(graph).encode())
    page.goto(path.as_uri())


def test_select_pan_and_zoom(page, tmp_path):
    assert main(["show", str(examples.digits()), "-o", str(tmp_path / "digits.html")]) == 0
    page.goto((tmp_path / "digits.html").as_uri())
    page.get_by_label("Search").fill("Dense/Weights")
    page.locator(".moco-row").click()
    expect(page.locator(".moco-inspector")).to_contain_text("float32 192×10 · mean")
    halo = page.locator(".moco-halo")
    expect(halo).to_be_in_viewport()
    start = halo.bounding_box()
    page.mouse.move(40, 200)
    page.mouse.down()
    page.mouse.move(140, 230, steps=3)
    page.mouse.up()
    moved = halo.bounding_box()
    assert (round(moved["x"] - start["x"]), round(moved["y"] - start["y"])) == (100, 30)
    page.get_by_label("Zoom in").click()
    assert halo.bounding_box()["width"] > 1.2 * start["width"]
    page.get_by_title("Go to this node").click()
    expect(page.locator(".moco-name")).to_have_text("flatten/Reshape")


def test_open_groups_overlap_nothing_and_cards_hold_their_text(page, tmp_path):
    visit(page, tmp_path, graphs.tangle(seed=2, size=150))
    page.get_by_label("Search").fill("add")
    for _ in range(45):
        page.keyboard.press("Enter")
    expect(page.locator(".moco-canvas [data-id]", has_text="−")).not_to_have_count(0)
    cards = page.locator(".moco-canvas [data-id]").evaluate_all(
        """cards => cards.map(card => [card, ...card.querySelectorAll("rect")].map(part => {
            const { left, top, right, bottom } = part.getBoundingClientRect();
            return [left, top, right, bottom];
        }))"""
    )
    assert len(cards) > 45
    for whole, *rectangles in cards:
        assert whole[2] <= max(rectangle[2] for rectangle in rectangles) + 0.5
    for (a, *_), (b, *_) in combinations(cards, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_regions_open(page, tmp_path):
    visit(page, tmp_path, graphs.loop())
    for text in ("While", "body", "Tanh"):
        page.locator(".moco-canvas [data-id]", has_text=text).last.click()
    expect(page.locator(".moco-op")).to_have_text("Tanh")


def test_the_menu_switches_between_signatures(page, tmp_path):
    encode, classify = graphs.two_signatures().signatures.values()
    visit(page, tmp_path, mn.Model({"encode": encode, MARKUP: classify}))
    expect(page.locator(".moco-canvas")).to_contain_text("Tanh")
    page.get_by_title("Signature").select_option(MARKUP)
    page.locator(".moco-row", has_text="Softmax").click()
    expect(page.locator(".moco-inspector")).to_contain_text(mn.ops.Softmax.description)
    assert page.locator("img").count() == 0


def test_markup_in_names_stays_text(page, tmp_path):
    name = f"<!--<script>{MARKUP}"
    visit(page, tmp_path, graphs.named(name, blocks=25))
    page.locator(".moco-row", has_text="Dense").first.click()
    expect(page.locator(".moco-name")).to_have_text(name)
    assert page.title() == name and page.locator("img").count() == 0
