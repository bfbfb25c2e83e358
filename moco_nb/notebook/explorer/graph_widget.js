export default {
  render({ model, el }) {
    const kernel = new Kernel(model);
    let [index, select, shown] = [null, null, 0];
    const update = () => {
      if (index !== model.get("_index")) {
        [index, shown] = [model.get("_index"), 0];
        const ask = (kind, id) => kernel.ask(index.key, kind, id);
        const onPick = (id) => kernel.pick(index.key, (shown = id));
        select = mountGraph(el, index, kernel.signatureMenu(), ask, onPick);
      }
      if (shown !== model.get("_selection")) select((shown = model.get("_selection")));
    };
    model.on("change:_index change:_selection", update);
    update();
  },
};
