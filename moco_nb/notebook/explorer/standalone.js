/** The explorer in a file of its own. `data` has every answer for each signature. */
function mountPage(data, current = 0) {
  const options = data.map(({ key }, index) => [index, key]);
  const menu = signatureMenu(options, current, (index) => mountPage(data, index));
  const ask = async (kind, id) => data[current][kind][id];
  mountGraph(document.body, data[current].index, menu, ask, () => {});
}
