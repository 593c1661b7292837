// Changes `node`'s content to that of `wanted`, and touches only what differs. A reader's selection,
// and the position of a block that they have scrolled, then stay.
export function patch(node, wanted) {
  const children = [...wanted.childNodes];
  while (node.childNodes.length > children.length) node.lastChild.remove();
  children.forEach((child, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(child);
    else if (old instanceof Text && child instanceof Text) patchText(old, child.data);
    // A button's action is not in its markup.
    else if (!child.onclick && old.cloneNode().isEqualNode(child.cloneNode())) patch(old, child);
    else old.replaceWith(child);
  });
}

function patchText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  if (old !== text) node.replaceData(same, old.length - same, text.slice(same));
}
