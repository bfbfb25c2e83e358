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

  ask(sheet, kind, id) {
    const ticket = Math.random().toString(36);
    this.model.send({ sheet, kind, id, ticket });
    return new Promise((resolve) => this.waiting.set(ticket, resolve));
  }

  pick(sheet, id) {
    this.model.send({ sheet, kind: "pick", id });
  }
}
