// Renders every plot and operates every control of a report, then returns the errors found.
async () => {
  const selectAll = (selector) => [...document.querySelectorAll(selector)];
  const waitForFrame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const errors = [];

  for (const summary of selectAll("details:not([open]) > summary")) summary.click();
  for (const plot of selectAll("div.plot[id]")) {
    for (let frameCount = 0; frameCount < 5 && !plot.data; frameCount++) {
      plot.scrollIntoView();
      await waitForFrame();
    }
    if (!plot.data) errors.push(`#${plot.id} is not drawn`);
  }
  for (const select of selectAll("select")) {
    for (const index of new Set([select.length - 1, 0])) {
      if (index === select.selectedIndex) continue;
      select.selectedIndex = index;
      select.dispatchEvent(new Event("change", { bubbles: true }));
    }
  }
  for (const input of selectAll("input")) {
    for (const text of ["<(\\", "#99999", ""]) {
      input.value = text;
      input.dispatchEvent(new Event("input", { bubbles: true }));
    }
  }
  selectAll("button").at(-1)?.click();
  await waitForFrame();

  for (const { hash } of selectAll("a[href^='#']")) {
    if (!document.getElementById(hash.slice(1))) errors.push(`${hash} has no target`);
  }
  for (const control of selectAll("select, input")) {
    if (!control.labels.length) errors.push(`#${control.id} has no label`);
  }
  return errors.concat(document.body.innerText.match(/.*\b(undefined|NaN|nan)\b.*/g) ?? []);
}
