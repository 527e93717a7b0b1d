// Numbers and names as text.

/** Control and direction characters are spelt out, so that a name cannot hide or reorder the text around it. */
export function printable(value) {
  const text = typeof value === "object" ? JSON.stringify(value) : String(value);
  const spelt = (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Cs}]/gu, spelt);
}

export const whole = (count) => count.toLocaleString("en-US");
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const basename = (path) => String(path).split(/[\\/]/).pop();

export function number(value) {
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size >= 1e5 || (size > 0 && size < 1e-3)) return value.toExponential(2).replace(/\.?0*e\+?/, "e");
  return String(size >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
}

/** The end of a qualified name says the most. */
export function tail(text, length) {
  if (text.length <= length) return text;
  const dot = text.indexOf(".", text.length - length);
  return `…${dot >= 0 && text.length - dot > length / 2 ? text.slice(dot + 1) : text.slice(1 - length)}`;
}

export function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 120) return `${minutes} min ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}
