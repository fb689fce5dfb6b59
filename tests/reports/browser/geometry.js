// What the browser has really drawn. Each function returns the offenders, so that a failure names them.
(() => {
  const SLACK = 1; // Pixels, for rounding.

  function texts() {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
    while (walker.nextNode()) {
      const node = walker.currentNode, range = new Range();
      range.selectNode(node);
      const boxes = [...range.getClientRects()].filter(box => box.width > 0);
      const isShown = boxes.length && node.parentElement.checkVisibility();
      if (node.data.trim() && isShown) found.push({node, parent: node.parentElement, boxes});
    }
    return found;
  }

  function channels(colour) {
    const [red, green, blue, alpha = 1] = colour.match(/[\d.]+/g).map(Number);
    return [red, green, blue, alpha];
  }

  function background(element) {
    if (!element) return [255, 255, 255];
    const [red, green, blue, alpha] = channels(getComputedStyle(element).backgroundColor);
    const below = alpha < 1 ? background(element.parentElement) : [0, 0, 0];
    return [red, green, blue].map((value, i) => alpha * value + (1 - alpha) * below[i]);
  }

  // As WCAG defines it.
  function contrast(...colours) {
    const linear = value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
    const [dark, light] = colours
      .map(colour => colour.map(value => linear(value / 255)))
      .map(([red, green, blue]) => 0.2126 * red + 0.7152 * green + 0.0722 * blue)
      .sort((a, b) => a - b);
    return (light + 0.05) / (dark + 0.05);
  }

  const textsWhere = test => texts().filter(test).map(text => text.node.data);

  window.geometry = {
    countTexts: () => texts().length,

    cutOff: () => textsWhere(({parent, boxes}) => {
      const frame = parent.closest("td, th, .phase, figure, .parts, summary, .measurement, body");
      const {left, right} = frame.getBoundingClientRect();
      // Spaces at the end of a line may hang over its edge.
      const hanging = getComputedStyle(parent).whiteSpace === "pre-wrap" ? 8 : 0;
      return boxes.some(box => box.left < Math.max(left, 0) - SLACK
        || box.right > Math.min(right, innerWidth) + SLACK + hanging);
    }),

    smallerThan: pixels => textsWhere(({parent}) => {
      const {a, d} = parent.getScreenCTM?.() ?? {a: 1, d: 1};
      return parseFloat(getComputedStyle(parent).fontSize) * Math.min(a, d) < pixels;
    }),

    fainterThan: ratio => textsWhere(({parent}) =>
      contrast(channels(getComputedStyle(parent).color), background(parent)) < ratio),

    overlapping() {
      const all = texts().flatMap(({node, boxes}) => boxes.map(box => ({node, box})));
      all.sort((one, other) => one.box.top - other.box.top);
      const pairs = [];
      all.forEach(({node, box}, i) => {
        for (let j = i + 1; j < all.length && all[j].box.top < box.bottom - SLACK; j++) {
          const other = all[j].box;
          const shared = Math.min(box.right, other.right) - Math.max(box.left, other.left);
          if (shared > SLACK && all[j].node !== node) pairs.push([node.data, all[j].node.data]);
        }
      });
      return pairs;
    },

    brokenWords: () => texts().filter(({parent}) => parent.closest("code")).flatMap(({node}) =>
      [...node.data.matchAll(/\w+/g)].filter(word => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
      }).map(word => word[0])),

    // For each of a chart's lines, its contrast with each band and with the background.
    lineContrasts(chart) {
      const grounds = [...chart.querySelectorAll("path.band")]
        .map(band => channels(getComputedStyle(band).fill)).concat([background(chart)]);
      return Object.fromEntries([...chart.querySelectorAll("line")].map(line => [
        line.classList[1],
        grounds.map(ground => contrast(channels(getComputedStyle(line).stroke), ground)),
      ]));
    },
  };
})();
