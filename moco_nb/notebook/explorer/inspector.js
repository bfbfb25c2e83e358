/** The panel that describes the selected node. */
class Inspector {
  constructor() {
    this.element = block("inspector");
  }

  /** What it says while nothing is selected. */
  introduce(sections, hint = "") {
    this.pending = null;
    const parts = sections.map(([title, entries]) => this.section(title, entries));
    this.element.replaceChildren(...parts, block("hint", hint));
  }

  async describe(pending, onLink) {
    this.pending = pending;
    const { name, op, description, note, sections, histograms } = await pending;
    if (this.pending !== pending) return;
    this.element.replaceChildren(
      block("part", block("op", op), block("name", name), block("key", description), block("note", note)),
      ...histograms.map((histogram) => this.histogram(histogram)),
      ...sections.map(([title, entries]) => this.section(title, entries, onLink)),
    );
    this.element.scrollTop = 0;
  }

  section(title, entries, onLink) {
    const lines = entries.map(([key, text, id]) => {
      const value = id ? button(text, "Go to this node", () => onLink(id)) : text;
      return block("entry", block("key", key), block("value", value));
    });
    return block("part", block("label", title), ...lines);
  }

  histogram({ name, counts, low, high, caption }) {
    const most = Math.max(...counts);
    const bars = counts.map((count) => {
      const bar = element("i", { title: count.toLocaleString("en") });
      bar.style.height = count ? `max(1px, ${(100 * count) / most}%)` : 0;
      return bar;
    });
    const axis = block("axis", element("span", {}, low), element("span", {}, high));
    return block("part", block("label", name), block("histogram", ...bars), axis, block("key", caption));
  }
}
