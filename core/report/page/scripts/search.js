// What is typed into a filter. An op's number, a block, a dtype, a cast's direction and an op type
// are each one fact about an item: as loose words they would also match names and reasons.

const DTYPE = String.raw`(?:b?float|b?fp?)(?:16|32|64)|half`;
const ARROW = String.raw`(?: to | ?(?:->|→|=>) ?)`;
const TERM = new RegExp(
  [
    String.raw`(?:from )?(?<from>${DTYPE})${ARROW}(?<to>${DTYPE})`,
    String.raw`(?:casts? )?(?<side>from|to) (?<end>${DTYPE})`,
    String.raw`casts? (?<way>up|down)`,
    String.raw`block ?(?<block>\d+)`,
    String.raw`(?:ops? ?#?|#)?(?<first>\d+)(?:(?: ?[-–] ?| to )(?<last>\d+))?`,
    String.raw`(?:in )?(?<dtype>${DTYPE}|no floats)`,
    String.raw`(?<word>\S+)`,
  ]
    .map((pattern) => `(?:${pattern})(?=,? |,?$),?`)
    .join("|"),
  "g",
);

function dtypeNamed(word) {
  if (word === "half") return "float16";
  return word.replace(/^(b?)(?:float|fp?)(\d\d)$/, "$1float$2");
}

const lowered = (texts) =>
  [texts]
    .flat(Infinity)
    .filter(Boolean)
    .map((text) => printable(text).toLowerCase());

// An item's types, names and reasons as a search compares them.
const textCaches = new Map();
function textsOf(item, facets) {
  if (!textCaches.has(facets)) textCaches.set(facets, new Map());
  const cache = textCaches.get(facets);
  if (!cache.has(item)) {
    const [types, names, reasons] = ["types", "names", "reason"].map((key) =>
      lowered(facets[key](item)),
    );
    const all = lowered([facets.text?.(item) ?? names, reasons]).join("\n");
    cache.set(item, { types, names, all });
  }
  return cache.get(item);
}

const opTypes = new Set(lowered(nodes.map((node) => node.type)));

// A whole type or name does not also find the longer ones that hold it.
function wordTerm(word, items, facets) {
  const texts = (item) => textsOf(item, facets);
  const bare = word.replace(/,$/, "");
  if (opTypes.has(bare)) {
    const reading = `${facets.relation ?? "of"} ${facets.relation ? "an op of " : ""}type ${bare}`;
    return { reading, test: (item) => texts(item).types.includes(bare) };
  }
  const isNamed = (item) => texts(item).names.includes(bare);
  if (items.some(isNamed)) return { reading: `with the name ${bare}`, test: isNamed };
  return { reading: `with “${bare}”`, test: (item) => texts(item).all.includes(bare) };
}

function termOf({ from, to, side, end, way, block, first, last, dtype, word }, items, facets) {
  const casts = (test) => (item) => !!facets.cast(item) && test(facets.cast(item));
  if (from) {
    const [source, target] = [from, to].map(dtypeNamed);
    const test = casts((cast) => cast.from === source && cast.to === target);
    return { reading: `that cast ${source} to ${target}`, test };
  }
  if (side) {
    const test = casts((cast) => cast[side] === dtypeNamed(end));
    return { reading: `that cast ${side} ${dtypeNamed(end)}`, test };
  }
  if (way) return { reading: `that cast ${way}`, test: casts((cast) => castWay(cast) === way) };
  if (block) return { reading: `in block ${block}`, test: (item) => facets.block(item) === +block };
  if (first) {
    const span = last ? `${first} to ${last}` : first;
    const within = (number) => number >= +first && number <= +(last ?? first);
    const reading = facets.relation ? `${facets.relation} op ${span}` : `numbered ${span}`;
    return { reading, test: (item) => facets.numbers(item).some(within) };
  }
  if (dtype) {
    const name = dtypeNamed(dtype);
    return { reading: `in ${name}`, test: (item) => facets.dtypes(item).includes(name) };
  }
  return wordTerm(word, items, facets);
}

// The `items` that the text finds, and its `reading` in words, so that a surprise explains itself.
// `facets` are functions that tell an item's facts.
function search(items, typed, facets) {
  const text = typed.trim().toLowerCase().replace(/\s+/g, " ");
  if (!text) return { items, reading: "" };
  const parts = [...text.matchAll(TERM)].map((match) => match.groups);
  let terms = parts.map((part) => termOf(part, items, facets));
  // Words that stand so in a reason, as when they were copied from one, are that phrase.
  const hasPhrase = (item) => textsOf(item, facets).all.includes(text);
  const isProse = parts.length > 1 && parts.some(({ word }) => word && !opTypes.has(word));
  if (isProse && items.some(hasPhrase)) terms = [{ reading: `with “${text}”`, test: hasPhrase }];
  return {
    items: items.filter((item) => terms.every(({ test }) => test(item))),
    reading: `${facets.noun} ${terms.map(({ reading }) => reading).join(", ")}.`,
  };
}
