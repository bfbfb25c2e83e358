/** A widget's line to its kernel. Every view of a widget hears every answer, hence the tickets. */
class Kernel {
  constructor(model) {
    this.model = model;
    this.waiting = new Map();
    model.on("msg:custom", ({ ticket, answer }) => {
      this.waiting.get(ticket)?.(answer);
      this.waiting.delete(ticket);
    });
  }

  ask(pane, kind, id) {
    const ticket = Math.random().toString(36);
    this.model.send({ pane, kind, id, ticket });
    return new Promise((resolve) => this.waiting.set(ticket, resolve));
  }

  /** A menu that shows the widget's `signature`, and sets it. */
  signatureMenu() {
    return signatureMenu(this.model.get("_signatures"), this.model.get("signature"), (key) => {
      this.model.set("signature", key);
      this.model.save_changes();
    });
  }

  pick(pane, id) {
    this.model.send({ pane, kind: "pick", id });
  }
}
