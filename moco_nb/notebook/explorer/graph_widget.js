export default {
  render({ model, el }) {
    const kernel = new Kernel(model);
    let shown = 0;
    const onPick = (id) => kernel.pick(0, (shown = id));
    const select = mountGraph(el, model.get("_index"), (kind, id) => kernel.ask(0, kind, id), onPick);
    const follow = () => shown !== model.get("_selection") && select((shown = model.get("_selection")));
    model.on("change:_selection", follow);
    follow();
  },
};
