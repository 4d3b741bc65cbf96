// The one way to change something: fill in a form, see what it would do, confirm, and see what it did.
//
// An action has a `title`, and any of:
//   on, about  What it acts on, and a sentence on what it does.
//   prepare    Reads what the form shows. That is `seen`, and no refresh changes it.
//   fields     (seen, values) gives the form's content.
//   send       (values, { dry_run, seen, preview }) makes the call. `verb` is on its button, red if `danger`.
//   gist       (reply) gives what must be as in the preview, or the operator is asked again. Without it there
//              is no preview. With `eager`, the preview comes unasked.
//   show       (reply) gives the preview or the result.
//   anyone     It needs no token.

import { expireRecent, session, signIn } from "./api.js";
import { h, readAgain, redraw, update } from "./dom.js";
import { sentence } from "./format.js";
import { tokenField, valuesOf } from "./forms.js";
import { buttons, note } from "./parts.js";

const element = document.querySelector("dialog");
let current = null;

export const dialogIsOpen = () => element.open;

// `make` is called at the press, so that the action is about what the page shows then.
export const actionButton = (text, make, properties) =>
  h(
    "button",
    {
      disabled: Boolean(session.readOnly),
      title: session.readOnly || null,
      onclick: () => open(make()),
      ...properties,
    },
    text,
  );

export const rowButton = (text, about, make) =>
  actionButton(text, make, { class: "link", "aria-label": `${text} ${about}` });

export function open(action) {
  current = new Dialog(action);
  return current.start();
}

export const askForToken = () =>
  open({
    title: "Sign in",
    about: "This tab keeps the token until it is closed, or you sign out.",
    anyone: true,
    fields: () => tokenField("The first is in the daemon's state_dir/admin.token."),
    verb: "Sign in",
    send: async () => true,
  });

element.addEventListener("close", () => {
  if (element.open) return; // The next one has been opened already.
  current = null;
  element.replaceChildren(); // It may show a new token.
  if (document.activeElement === document.body) document.querySelector("h1")?.focus({ preventScroll: true });
});

class Dialog {
  values = {};
  seen;
  preview;
  result;
  error;
  busy = false;
  moved = false; // Things have changed since the preview.
  unasked; // The preview that an eager action begins with.

  constructor(action) {
    this.action = action;
  }

  get needsToken() {
    return !this.action.anyone && (!session.caller || session.caller.role === "reader" || this.error?.refused);
  }

  async start() {
    element.replaceChildren();
    this.draw();
    element.showModal();
    await this.attempt(async () => (this.seen = await this.action.prepare?.()));
    this.focus("[autofocus]", "input, select", "h2");
    if (this.action.eager && !this.needsToken && current === this) {
      this.read();
      this.unasked = this.attempt(() => this.look());
    }
  }

  // Returns the token, which is kept apart so that no action sends it on.
  read() {
    const { token, ...values } = valuesOf(element.querySelector("form"));
    this.values = values;
    return token;
  }

  async attempt(work) {
    if (this.busy) return;
    this.busy = true;
    this.draw();
    try {
      await work();
      this.error = null;
    } catch (error) {
      [this.error, this.preview] = [error, null];
      // The operator is now told of the other change, so the next attempt may replace it.
      if (error.status === 409) this.seen = await this.action.prepare?.().catch(() => this.seen);
    }
    this.busy = false;
    this.draw();
  }

  async submit(step) {
    await this.unasked; // Or a quick Enter would be lost.
    if (this.busy || current !== this || !element.querySelector("form").reportValidity()) return;
    const token = this.read();
    await this.attempt(async () => {
      if (token) await signIn(token);
      await step();
    });
    if (this.result && !this.action.show && current === this) element.close();
    this.focus("[role=alert]", ".outcome");
    const changed = this.result || this.error?.status === 409;
    if (changed) expireRecent();
    redraw();
    if (changed || token) readAgain();
  }

  async look() {
    const values = this.values;
    const reply = await this.action.send(values, { dry_run: true, seen: this.seen });
    if (values === this.values) [this.preview, this.moved] = [reply, false];
  }

  async act() {
    const { action, values, seen, preview } = this;
    if (action.gist) {
      const now = await action.send(values, { dry_run: true, seen, preview });
      if (values !== this.values || current !== this) return; // Edited or cancelled meanwhile.
      this.moved = JSON.stringify(action.gist(now)) !== JSON.stringify(action.gist(preview));
      if (this.moved) return void (this.preview = now);
    }
    try {
      this.result = await action.send(values, { seen, preview });
    } catch (error) {
      if (error.status === 0) error.message += ", so look whether the change was made before you repeat it";
      throw error;
    } finally {
      // Closing the form cannot take the call back, so its answer must still be seen.
      if (!current) {
        current = this;
        element.showModal();
      }
    }
  }

  edited({ target }) {
    if (["reason", "token"].includes(target.name)) return;
    this.read();
    this.preview = null;
    this.draw();
  }

  focus(...selectors) {
    if (current !== this) return;
    selectors
      .map((each) => element.querySelector(each))
      .find(Boolean)
      ?.focus();
  }

  draw() {
    if (current !== this) return;
    const { action, result, preview, error } = this;
    const reply = result ?? preview;
    const onsubmit = (event) => {
      event.preventDefault();
      this.submit(() => (action.gist ? this.look() : this.act()));
    };
    const outcome =
      reply &&
      action.show &&
      h(
        "section",
        { class: `outcome ${result ? "good" : "note"}`, tabindex: -1, "aria-label": result ? "Result" : "Preview" },
        h("h3", {}, result ? "Done" : "Preview: nothing has changed yet"),
        !result &&
          this.moved &&
          h("p", { class: "notice error" }, "Things have changed since your preview. Look again."),
        action.show(reply),
      );
    update(
      element,
      h(
        "form",
        { onsubmit, oninput: (event) => this.edited(event), "aria-busy": String(this.busy) },
        h(
          "header",
          {},
          h("h2", { id: "dialog-title", tabindex: -1 }, action.title),
          action.on && h("code", {}, action.on),
        ),
        h(
          "div",
          { class: "body" },
          !result && this.form(),
          error && h("p", { class: "notice error", role: "alert", tabindex: -1 }, sentence(error.message)),
          outcome,
        ),
        h("footer", {}, this.buttons()),
      ),
    );
  }

  form() {
    const { action, seen, values } = this;
    if (action.prepare && !seen) return !this.error && note("Reading…");
    const { caller } = session;
    const why = caller
      ? `The token ${caller.name} has the role ${caller.role}. Give one that may do this.`
      : "A change needs a token.";
    return [
      action.about && note(action.about),
      h("div", { class: "fields" }, action.fields?.(seen, values), this.needsToken && tokenField(why)),
    ];
  }

  buttons() {
    const { action, preview, result } = this;
    const done = result || !action.send;
    const close = h(
      "button",
      { type: "button", "data-key": "close", onclick: () => element.close() },
      done ? "Close" : "Cancel",
    );
    const style = action.danger ? "danger" : "primary";
    if (done || (action.prepare && !this.seen)) return buttons(close);
    if (!action.gist) return buttons(h("button", { class: style }, action.verb), close);
    // Enter in a field only ever previews. This button appears beside the others, so a double click misses it.
    const confirm = {
      type: "button",
      "data-key": "confirm",
      class: style,
      onclick: () => this.submit(() => this.act()),
    };
    return buttons(
      preview && h("button", confirm, action.verb),
      h("button", { class: !preview && "primary" }, "Preview"),
      close,
    );
  }
}
