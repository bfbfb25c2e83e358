const HINT = "Click a node to inspect it, and to follow it through every stage, pass and rewrite.";

/** Steps through a conversion. A position is [step, rewrite], where rewrite 0 is the whole step. */
class Stepper {
  constructor(model) {
    Object.assign(this, { model, kernel: new Kernel(model), steps: model.get("_menu") });
    this.inspector = new Inspector();
    this.canvases = [0, 1].map((side) => new Canvas((id) => this.pick(side, id)));
    this.entries = this.steps.map(({ name, isStage, rewrites }, step) => {
      const entry = button(element("span", {}, name), name, () => this.go([step, 0]));
      entry.append(element("small", {}, isStage ? "" : String(rewrites)));
      entry.classList.toggle("moco-stage", isStage);
      return entry;
    });
    const slide = () => this.go([this.position[0], Number(this.slider.value)]);
    this.slider = element("input", { type: "range", min: 0, title: "Rewrite", onchange: slide });
    [this.title, this.caption, this.counter] = ["title", "caption", "found"].map((name) => block(name));
    this.following = block("following");
    const bar = block(
      "bar",
      button("◀", "Previous", () => this.move(-1)),
      button("▶", "Next", () => this.move(1)),
      this.title,
      this.caption,
      this.counter,
      this.slider,
    );
    const sides = ["before", "after"].map((label, side) =>
      block("main", block("label", label), this.canvases[side].element),
    );
    const main = block("main", block("split", ...sides), this.following, this.inspector.element);
    this.element = frame(bar, block("split", block("menu", ...this.entries), main));
    this.element.classList.add("moco-steps");
    model.on("change:_view", () => this.show());
    model.on("change:_followed", () => this.follow());
    this.show();
  }

  get position() {
    return [this.model.get("step"), this.model.get("rewrite")];
  }

  go([step, rewrite]) {
    this.model.set("step", step);
    this.model.set("rewrite", rewrite);
    this.model.save_changes();
  }

  move(by) {
    const [step, rewrite] = this.position;
    const next = this.steps[step + by];
    if (rewrite + by >= 0 && rewrite + by <= this.steps[step].rewrites) this.go([step, rewrite + by]);
    else if (next) this.go([step + by, by > 0 ? 0 : next.rewrites]);
  }

  pick(side, id) {
    const { key } = this.sheets[side];
    this.kernel.pick(key, id);
    if (id) this.inspector.describe(this.kernel.ask(key, "details", id), (to) => this.pick(side, to));
    else this.inspector.introduce([], HINT);
  }

  show() {
    const { title, caption, sheets, position } = this.model.get("_view");
    const [step, rewrite] = position;
    const { rewrites, isStage } = this.steps[step];
    this.sheets = sheets;
    this.title.textContent = title;
    this.caption.textContent = this.caption.title = caption;
    const whole = isStage ? "whole stage" : "whole pass";
    this.counter.textContent = rewrite ? `rewrite ${rewrite} of ${rewrites}` : whole;
    Object.assign(this.slider, { max: rewrites, value: rewrite, disabled: !rewrites });
    this.entries.forEach((entry, index) => entry.classList.toggle("moco-current", index === step));
    sheets.forEach((sheet, side) => {
      this.canvases[side].load(sheet, (kind, id) => this.kernel.ask(sheet.key, kind, id));
    });
    this.inspector.introduce([], HINT);
    this.follow();
  }

  follow() {
    const { name, ids = {}, stops = [] } = this.model.get("_followed");
    this.sheets.forEach(({ key }, side) => this.canvases[side].reveal(ids[key] ?? []));
    const touched = new Set(stops.map(([step]) => step));
    this.entries.forEach((entry, step) => entry.classList.toggle("moco-touched", touched.has(step)));
    const [step, rewrite] = this.model.get("_view").position;
    const order = (stop) => stop[0] - step || stop[1] - rewrite;
    const jump = (label, title, stop) =>
      Object.assign(button(label, title, () => this.go(stop)), { disabled: !stop });
    this.following.hidden = name === undefined;
    this.following.replaceChildren(
      jump("◀", "Its previous rewrite", stops.findLast((stop) => order(stop) < 0)),
      jump("▶", "Its next rewrite", stops.find((stop) => order(stop) > 0)),
      block("caption", "Following ", element("b", {}, name ?? ""), `; rewrites that touch it: ${stops.length}`),
      button("Stop", "Stop following", () => this.pick(0, 0)),
    );
  }
}

export default {
  render({ model, el }) {
    el.append(new Stepper(model).element);
  },
};
