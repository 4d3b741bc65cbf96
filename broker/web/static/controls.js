// The form that sets limits, pauses, drains and resumes.

import { call, pathOf } from "./api.js";
import { h } from "./dom.js";
import { KEYS } from "./limits.js";
import { buttons, card, field, number, sentence, tokenField } from "./parts.js";

const WHOLE = "\\d{1,12}";

export class Controls {
  constructor(app, name) {
    this.app = app;
    this.scope = `entries/${name}`;
    this.outcome = null;
    this.busy = false;
  }

  render(entry) {
    const own = `entries/${entry.name}`;
    const scopes = new Set([
      own,
      ...Object.keys(entry.sub_entries).map((name) => `${own}/sub_entries/${name}`),
      ...Object.keys(entry.clients).map((name) => `${own}/clients/${name}`),
      ...[...entry.all_limits, ...entry.closures].map((each) => each.scope),
      this.scope,
    ]);
    const limits = new Map(
      entry.all_limits.filter((each) => each.scope === this.scope).map((each) => [each.key, each.limit]),
    );
    const limit = (key) =>
      field(
        key,
        h("input", {
          name: key,
          autocomplete: "off",
          pattern: ` *(${key === "budget" ? `${WHOLE}(\\.\\d+)?` : WHOLE}|[Nn]one)? *`,
          title: "A number, or none to lift the limit",
          placeholder: limits.get(key) ?? "none",
        }),
      );
    const choose = (event) => {
      this.scope = event.target.value;
      this.app.render();
    };
    const option = (scope) => h("option", { "data-key": scope, selected: scope === this.scope }, scope);
    const button = (value, text, style) => h("button", { value, class: style }, text);
    return card(
      "Change",
      null,
      h(
        "form",
        { onsubmit: (event) => this.submit(event), "aria-busy": String(this.busy) },
        field("Scope", h("select", { onchange: choose }, [...scopes].map(option)), "wide"),
        [...KEYS, ...(limits.has("budget") ? ["budget"] : [])].map(limit),
        field("For (30m, 2h, 1d)", h("input", { name: "ttl", placeholder: "for good", autocomplete: "off" })),
        field("Retire within", h("input", { name: "deadline", placeholder: "no deadline", autocomplete: "off" })),
        field("Reason", h("input", { name: "reason", maxlength: 500, autocomplete: "off" }), "wide"),
        !this.app.mayWrite && tokenField(),
        buttons(button("set", "Set limits", "primary"), button("preview", "Preview"), button("reset", "Reset to the file")),
        buttons(button("pause", "Pause"), button("drain", "Drain"), button("retire", "Retire"), button("resume", "Resume")),
        h("output", { class: `wide ${this.outcome?.tone ?? ""}` }, this.outcome?.text),
      ),
    );
  }

  async submit(event) {
    event.preventDefault();
    if (this.busy) return;
    const [form, action] = [event.target, event.submitter.value];
    const given = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
    const { token, ttl, reason, deadline, ...limits } = Object.fromEntries(given);
    this.busy = true;
    this.outcome = null;
    this.app.render();
    try {
      if (token) await this.app.signIn(token);
      this.outcome = { tone: "good", text: await ACTIONS[action](this.scope, limits, { ttl, reason }, deadline) };
      if (action !== "preview") for (const input of form.querySelectorAll("input")) input.value = "";
    } catch (error) {
      if (error.refused) this.app.caller = null; // So that the form asks for another token.
      this.outcome = { tone: "error", text: sentence(error.message) };
    }
    this.busy = false;
    await this.app.refresh();
  }
}

function patchLimits(scope, limits, terms, query) {
  const values = Object.entries(limits).map(([key, text]) => [
    key,
    text.toLowerCase() === "none" ? null : Number(text),
  ]);
  if (!values.length) throw new Error("give at least one limit");
  return call("PATCH", `${pathOf(scope)}/limits`, { query, body: { ...Object.fromEntries(values), ...terms } });
}

async function drain(scope, body) {
  const { removes, retires, warnings } = await call("POST", "drain", { query: { scope }, body });
  const running = body.retire ? `Glideins told to retire: ${number(retires)}.` : "Running pilots stay.";
  return [`Draining ${scope}. Pilots to be removed: ${number(removes)}.`, running, ...warnings.map(sentence)].join(" ");
}

// Each returns a sentence on what it did.
const ACTIONS = {
  async set(scope, limits, terms) {
    const { warnings } = await patchLimits(scope, limits, terms);
    const values = Object.entries(limits).map((pair) => pair.join(" = "));
    return [`Set ${values.join(", ")} at ${scope}.`, ...warnings.map(sentence)].join(" ");
  },
  async preview(scope, limits, terms) {
    const { effects } = await patchLimits(scope, limits, terms, { dry_run: true });
    const each = effects.map(
      (effect) => `${number(effect.after)} instead of ${number(effect.before)} for ${effect.client} at ${effect.entry}`,
    );
    return `Nothing was changed. The next cycle would submit ${each.join("; ") || "the same"}.`;
  },
  async reset(scope, _, { reason = "" }) {
    const { lifted } = await call("DELETE", `${pathOf(scope)}/limits`, { query: { reason } });
    return lifted.length ? `The file's limits bind ${scope} again.` : `There is no override at ${scope}.`;
  },
  async pause(scope, _, terms) {
    await call("POST", "pause", { query: { scope }, body: terms });
    return `Paused ${scope}. Its pilots stay.`;
  },
  drain: (scope, _, terms, deadline) => drain(scope, { ...terms, deadline }),
  retire: (scope, _, terms, deadline) => drain(scope, { ...terms, deadline, retire: true }),
  async resume(scope, _, { reason }) {
    const { lifted, warnings } = await call("POST", "resume", { query: { scope }, body: { reason } });
    const done = lifted.length ? `Resumed ${scope}.` : `There is no pause or drain at ${scope}.`;
    return [done, ...warnings.map(sentence)].join(" ");
  },
};
