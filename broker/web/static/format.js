// Numbers, times and words as the page spells them.

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
export const number = (value) => NUMBERS.format(value);
export const orNone = (limit) => (limit === null ? "none" : number(limit));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const entryCount = (count) => plural(count, "entry", "entries");

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const spaced = (code) => code.replaceAll("_", " ");
export const sentence = (text) => (/^[a-z]+ /.test(text) ? capital(text) : text) + (/[.?]$/.test(text) ? "" : ".");

// In UTC, like the times in the daemon's own sentences.
export const day = (time) => new Date(time).toISOString().slice(0, 10);
export const clock = (time) => new Date(time).toISOString().slice(11, 19);
export const stamp = (time) => `${day(time)} ${clock(time)}`;
export const moment = (time) => `${day(time)} ${clock(time).slice(0, 5)} UTC`;

// The values of an object, each with its key as `name`.
export const named = (byName) => Object.entries(byName).map(([name, each]) => ({ ...each, name }));
