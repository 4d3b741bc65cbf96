// The address holds all that decides what is shown: #/VIEW/NAME?PARAMETERS. Filters have the API's names.

export const SELECTION = ["scope", "host", "where"];

// A list repeats its name. What is empty or false is left out.
export const queryOf = (values) =>
  new URLSearchParams(
    Object.entries(values).flatMap(([name, value]) =>
      [value]
        .flat()
        .filter((each) => each || each === 0)
        .map((each) => [name, each]),
    ),
  );

export function href(path, values = {}) {
  const query = String(queryOf(values)).replace(/%(2F|2C|3A|40)/g, decodeURIComponent);
  return `#/${path}${query && `?${query}`}`;
}

// Mail and chat programs may escape the signs that a name can have.
export const path = () => location.hash.match(/^#?\/?([^?]*)/)[1].replace(/%(2B|3A|40)/gi, decodeURIComponent);
const parameters = () => new URLSearchParams(location.hash.match(/\?(.*)/)?.[1]);
export const param = (name) => parameters().get(name) ?? "";
export const params = (name) => parameters().getAll(name);
export const query = (names) => Object.fromEntries(names.map((name) => [name, params(name)]));
export const selection = () => query(SELECTION);
export const selects = () => SELECTION.some(param);
export const ALL = { scope: ["*"] }; // A change must say where.
export const selectionOrAll = () => (selects() ? selection() : ALL);

// The present address, with some parameters changed.
export const here = (changed) => href(path(), { ...query([...parameters().keys()]), ...changed });

// `replace` is for steps too small for Back, such as a letter of a search.
export function go(address, { replace = false } = {}) {
  if (address !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", address);
  dispatchEvent(new Event("hashchange"));
}

export const set = (changed, how) => go(here(changed), how);
