// The atlas: feature cards, their search, and the dialog that inspects one feature.

const CARD_CONTEXTS = 7;
const DIALOG_CONTEXTS = 24;
const MAX_LISTED_MATCHES = 8;
const { features, concepts, map } = data;
const pictureRedraws = new Map();
const tokenMatches = new Map();

function mountCard(card, { name, picture }) {
  const drawPicture = mountPicture(card.querySelector(".picture"), picture, name);
  drawPicture(tokenMatches.get(card));
  pictureRedraws.set(card, drawPicture);
  if (picture.contexts) renderContexts(card.querySelector(".concordance"), picture, CARD_CONTEXTS);
}

// A term matches the start of a token, a whole token if it is quoted, a word of the name or shape, or a latent as #INDEX.
function matchTerm(feature, term) {
  const quoted = term.match(/^"(.+)"$/)?.[1];
  const isMatch = (token) => (quoted ? token === quoted : token.startsWith(term));
  const tokens = [...feature.tokens.keys()].filter((index) => isMatch(feature.tokens[index].toLowerCase()));
  const words = `${feature.name} ${feature.kind}`.split(" ");
  const latent = term.match(/^#(\d+)$/)?.[1];
  return tokens.length || words.includes(term) || (latent && feature.latents.includes(+latent)) ? tokens : null;
}

function applySearch() {
  const terms = getElement("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const feature of features) {
    const card = getElement(feature.id);
    const matches = terms.map((term) => matchTerm(feature, term));
    card.hidden = matches.includes(null);
    if (card.hidden) continue;
    const tokens = [...new Set(matches.flat())].slice(0, MAX_LISTED_MATCHES);
    const highlighted = feature.picture?.means.length ? tokens : [];
    card.querySelector(".matches").replaceChildren(...tokens.map((index) => createElement("mark", {}, feature.tokens[index])));
    if (`${highlighted}` === `${tokenMatches.get(card) ?? []}`) continue;
    tokenMatches.set(card, highlighted);
    if (pictureRedraws.has(card)) drawWhenVisible(card, () => pictureRedraws.get(card)(tokenMatches.get(card)));
  }
  const [rankedCount, otherCount] = [":is(#ranked, #duplicates)", "#unranked"].map((id) => document.querySelectorAll(`${id} .card:not([hidden])`).length);
  const counts = getElement("unsupported") ? `${rankedCount} supported, ${otherCount} not supported` : rankedCount + otherCount;
  getElement("match-count").textContent = terms.length ? `Matches: ${counts}` : "";
  if (terms.length) getElement("repeated")?.setAttribute("open", "");
  if (terms.length && !rankedCount) getElement("unsupported")?.setAttribute("open", "");
}

function openInspector(feature) {
  const dialog = getElement("inspector");
  if (!getElement("viewer")) dialog.append(getElement("inspector-content").content);
  const { picture } = feature;
  getElement("inspector-header").replaceChildren(...getElement(feature.id).querySelector("header").cloneNode(true).children);
  getElement("verdict").textContent = feature.reason ? `Shape: ${feature.reason}.` : "No shape was fitted.";
  getElement("latents").textContent = feature.latents.join(", ");
  getElement("tokens").textContent = feature.tokens.join(" · ");
  getElement("tokens").parentNode.hidden = !feature.tokens.length;
  const [, ...labels] = getElement("measures")?.tHead.rows[0].cells ?? [];
  const [, ...cells] = getElement(`${feature.id}-measures`)?.cells ?? [];
  renderStatistics(getElement("statistics"), cells.map((cell, index) => [labels[index].textContent, cell.textContent]));
  getElement("inspector-contexts").replaceChildren();
  if (picture.contexts) renderContexts(getElement("inspector-contexts"), picture, DIALOG_CONTEXTS);
  dialog.showModal();
  dialog.scrollTop = 0;
  plotCloud(picture.cloud, { ...picture, limits: feature.limits });
  plotTuning(feature);
  plotPersistence(feature);
  const mapped = features.filter((other) => other === feature || getElement(other.id).closest("#ranked"));
  plotMaps(map, mapped, mapped.indexOf(feature));
}

// A link's target may be hidden by the search.
function revealLinkTarget({ target }) {
  const hash = target.closest("a[href^='#']")?.hash;
  if (!hash || !getElement(hash.slice(1)).hidden) return;
  getElement("search").value = "";
  applySearch();
}

for (const feature of features.filter(({ picture }) => picture)) {
  const card = getElement(feature.id);
  drawWhenVisible(card, () => mountCard(card, feature));
  card.querySelector(".inspect").onclick = () => openInspector(feature);
}
for (const [index, concept] of concepts.entries()) {
  const card = getElement(`concept-${index}`);
  if (concept.picture) drawWhenVisible(card, () => mountCard(card, concept));
}
if (features.length) {
  getElement("search").oninput = applySearch;
  document.addEventListener("click", revealLinkTarget);
} else {
  drawWhenVisible(getElement("decoder"), () => plotMaps(map, []));
}
