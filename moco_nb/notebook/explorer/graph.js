const ROW_HEIGHT = 22;
const COLUMNS = { name: "name", op: "op", type: "type", parameters: "parameters", products: "multiply-adds" };
const HINT =
  "Click a node to inspect it, and a group to open it. Drag or scroll to pan. Hold Ctrl and scroll to zoom.";

/** The list of nodes. Only the rows in view exist, so it takes a graph of any size. */
class Table {
  constructor(items, onPick) {
    Object.assign(this, { items, onPick, selected: 0 });
    this.rows = block("rows");
    const titles = Object.values(COLUMNS).map((title) => element("span", {}, title));
    this.element = block("table", block("titles", ...titles), this.rows);
    this.element.onscroll = () => this.draw();
    this.filter("");
  }

  /** Keeps the rows that have every word in their name, op, type or constants' names. */
  filter(query) {
    const words = query.toLowerCase().split(/\s+/);
    this.ids = [...this.items.keys()].filter((id) => {
      const { name, op, type, constants = "" } = this.items[id];
      const text = `${name} ${op} ${type} ${constants}`.toLowerCase();
      return name !== undefined && words.every((word) => text.includes(word));
    });
    this.rows.style.height = `${this.ids.length * ROW_HEIGHT}px`;
    this.element.scrollTop = 0;
    this.select(this.selected);
  }

  select(id) {
    this.selected = id;
    const top = this.ids.indexOf(id) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.element;
    const isHidden = top < scrollTop || top + 2 * ROW_HEIGHT > scrollTop + clientHeight;
    if (top >= 0 && isHidden) this.element.scrollTop = top - 2 * ROW_HEIGHT;
    this.draw();
  }

  draw() {
    const first = Math.floor(this.element.scrollTop / ROW_HEIGHT);
    const rows = this.ids.slice(first, first + 30).map((id) => {
      const item = this.items[id];
      const cells = Object.keys(COLUMNS).map((key) => element("span", {}, element("bdi", {}, item[key] ?? "")));
      const row = block("row", ...cells);
      cells[1].title = item.description ?? "";
      row.classList.toggle("moco-current", id === this.selected);
      row.style.setProperty("--family", item.color ?? "var(--ink)");
      return Object.assign(row, { title: item.name, onclick: () => this.onPick(id) });
    });
    this.rows.style.paddingTop = `${first * ROW_HEIGHT}px`;
    this.rows.replaceChildren(...rows);
  }
}

/** Builds the graph explorer. Gives a function that selects an item by its id; 0 selects none. */
function mountGraph(parent, index, menu, ask, onPick) {
  const pick = (id) => {
    select(id);
    onPick(id);
  };
  const [canvas, inspector, table] = [new Canvas(pick), new Inspector(), new Table(index.items, pick)];
  const select = (id) => {
    table.select(id);
    canvas.reveal(id ? [id] : []);
    if (id) inspector.describe(ask("details", id), pick);
    else inspector.introduce(index.sections, HINT);
  };
  const found = block("found");
  const search = element("input", { type: "search", placeholder: "Search names, ops and types" });
  search.setAttribute("aria-label", search.placeholder);
  search.oninput = () => {
    table.filter(search.value);
    found.textContent = search.value && `${table.ids.length} found`;
  };
  search.onkeydown = (event) => {
    if (event.key !== "Enter" || !table.ids.length) return;
    const at = table.ids.indexOf(table.selected);
    pick(table.ids.at((event.shiftKey ? Math.max(at, 0) - 1 : at + 1) % table.ids.length));
  };
  const bar = block("bar", block("title", index.title), menu, block("caption", index.caption), found, search);
  parent.replaceChildren(frame(bar, block("split", block("main", canvas.element, table.element), inspector.element)));
  canvas.load(index, ask);
  select(0);
  return select;
}
