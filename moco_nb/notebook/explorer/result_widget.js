const HINT = "Click a node to inspect it, and to follow it through every stage, pass and rewrite.";

/** Steps through a conversion. A position is [step, rewrite], where rewrite 0 is the whole step. */
class Stepper {
  constructor(model) {
    Object.assign(this, { model, kernel: new Kernel(model) });
    this.inspector = new Inspector();
    this.canvases = [0, 1].map((side) => new Canvas((id) => this.pick(side, id)));
    this.decisions = new Inspector();
    this.decisions.element.className = "moco-decisions";
    [this.menu, this.signature] = [block("menu"), block("signature")];
    const slide = () => this.go([this.position[0], Number(this.slider.value)]);
    this.slider = element("input", { type: "range", min: 0, title: "Rewrite", onchange: slide });
    [this.title, this.caption, this.counter] = ["title", "caption", "found"].map((name) => block(name));
    this.following = block("following");
    const bar = block(
      "bar",
      button("◀", "Previous", () => this.move(-1)),
      button("▶", "Next", () => this.move(1)),
      this.signature,
      this.title,
      this.caption,
      this.counter,
      this.slider,
    );
    const sides = ["before", "after"].map((label, side) =>
      block("main", block("label", label), this.canvases[side].element),
    );
    const main = block("main", block("split", ...sides), this.following, this.decisions.element, this.inspector.element);
    this.element = frame(bar, block("split", this.menu, main));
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
    const { key } = this.panes[side];
    this.kernel.pick(key, id);
    if (id) this.inspector.describe(this.kernel.ask(key, "details", id), (to) => this.pick(side, to));
    else this.inspector.introduce([], HINT);
  }

  /** Lists the steps of the signature on show, each with how much it rewrote and decided. */
  listSteps() {
    this.steps = this.model.get("_menu");
    this.entries = this.steps.map(({ name, isStage, rewrites, decisions }, step) => {
      const title = isStage ? name : `${name}; rewrites: ${rewrites}, decisions: ${decisions}`;
      const entry = button(element("span", {}, name), title, () => this.go([step, 0]));
      entry.append(element("small", {}, isStage ? "" : String(rewrites + decisions)));
      entry.classList.toggle("moco-stage", isStage);
      return entry;
    });
    this.menu.replaceChildren(...this.entries);
  }

  show() {
    if (this.steps !== this.model.get("_menu")) this.listSteps();
    this.signature.replaceChildren(this.kernel.signatureMenu());
    const { title, caption, panes, position } = this.model.get("_view");
    const [step, rewrite] = position;
    const { rewrites, isStage } = this.steps[step];
    this.panes = panes;
    this.title.textContent = title;
    this.caption.textContent = this.caption.title = caption;
    const whole = isStage ? "whole stage" : "whole pass";
    this.counter.textContent = rewrite ? `rewrite ${rewrite} of ${rewrites}` : whole;
    Object.assign(this.slider, { max: rewrites, value: rewrite, disabled: !rewrites });
    this.entries.forEach((entry, index) => entry.classList.toggle("moco-current", index === step));
    panes.forEach((pane, side) => {
      this.canvases[side].load(pane, (kind, id) => this.kernel.ask(pane.key, kind, id));
    });
    this.inspector.introduce([], HINT);
    this.follow();
  }

  follow() {
    const { name, ids = {}, stops = [], decisions = [] } = this.model.get("_followed");
    const sections = [
      ["decisions about this node", decisions],
      ["decisions in this pass", this.model.get("_view").decisions],
    ].filter(([, entries]) => entries.length);
    this.decisions.introduce(sections);
    this.decisions.element.hidden = !sections.length;
    this.panes.forEach(({ key }, side) => this.canvases[side].reveal(ids[key] ?? []));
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
      block("caption", "Following ", element("b", {}, name ?? ""), `; steps that concern it: ${stops.length}`),
      button("Stop", "Stop following", () => this.pick(0, 0)),
    );
  }
}

export default {
  render({ model, el }) {
    el.append(new Stepper(model).element);
  },
};
