// What a reader would find wrong with the page's layout, as a list of sentences.
() => {
  const faults = [];
  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) faults.push("the page scrolls sideways");
  for (const block of document.querySelectorAll("div.math")) {
    if (block.scrollWidth > block.clientWidth + 1) faults.push(`cut: ${block.textContent}`);
  }
  for (const fraction of document.querySelectorAll("mfrac")) {
    const [top, bottom] = [...fraction.children].map((part) => part.getBoundingClientRect());
    if (top.bottom > bottom.top + 1) faults.push(`not stacked: ${fraction.textContent}`);
  }
  for (const formula of document.querySelectorAll("span.math")) {
    const after = formula.nextSibling ?? formula.parentNode.nextSibling;
    if (after?.nodeType !== Node.TEXT_NODE || !/^[.,:;)]/.test(after.data)) continue;
    const mark = new Range();
    mark.setStart(after, 0);
    mark.setEnd(after, 1);
    if (mark.getBoundingClientRect().left < formula.getBoundingClientRect().right - 2) {
      faults.push(`punctuation parted from ${formula.textContent}`);
    }
  }
  return faults;
}
