// The frame: which page is shown, the token, and refreshing.

import { ApiError, call, get, token } from "./api.js";
import { h, update } from "./dom.js";
import { EntryPage } from "./entry.js";
import { Overview } from "./overview.js";
import { badge, buttons, card, clock, sentence, tokenField } from "./parts.js";

const REFRESH = 5000;

class App {
  caller = null; // The token's owner.
  #page;
  #data;
  #error;
  #updated;
  #timer;
  #call = 0; // An answer to an earlier call may come late.

  get mayWrite() {
    return ["operator", "admin"].includes(this.caller?.role);
  }

  async navigate() {
    const name = location.hash.match(/^#\/entries\/([\w.@:+-]+)$/)?.[1];
    this.#page = name ? new EntryPage(this, name) : new Overview(this);
    this.#data = this.#error = null;
    this.render();
    await this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    const mine = ++this.#call;
    const [data, error] = await this.#page.load().then(
      (data) => [data],
      (error) => [null, error],
    );
    if (mine !== this.#call) return;
    this.#error = error;
    if (data) [this.#data, this.#updated] = [data, Date.now()];
    // Every refused call goes into the audit, so it is not repeated.
    if (error?.refused) this.#data = null;
    else if (!document.hidden) this.#timer = setTimeout(() => this.refresh(), REFRESH);
    this.render();
  }

  wake() {
    if (!document.hidden && !this.#error?.refused) this.refresh();
  }

  async signIn(secret) {
    const caller = await call("GET", "whoami", { secret });
    if (!caller.role) throw new ApiError(401, "the token is unknown, revoked or expired");
    this.caller = caller;
    token.keep(secret);
  }

  render() {
    const [data, error] = [this.#data, this.#error];
    const name = data?.status.name;
    document.title = [error ? "Not current" : data && this.#page.title(data), name, "pilot-broker"]
      .filter(Boolean)
      .join(" · ");
    const forget = () => {
      token.forget();
      this.caller = null;
      this.#page.log = null;
      this.refresh();
    };
    update(
      document.querySelector("#page"),
      h(
        "header",
        { class: "top" },
        h("a", { href: "#/", class: "brand" }, h("img", { src: "static/icon.svg", alt: "" }), "pilot-broker"),
        h("b", {}, name),
        data?.status.shadow && badge("note", "shadow"),
        data?.status.standby && badge("note", "standby"),
        h("span", { class: "updated muted small" }, data && `Updated ${clock(this.#updated)} UTC`),
        token.get() &&
          h("button", { onclick: forget }, `Forget ${this.caller ? `${this.caller.name}'s` : "the"} token`),
      ),
      error && !error.refused && this.#alarm(error, data),
      h(
        "main",
        { class: error && data && "stale" },
        error?.refused ? this.#tokenForm(error) : data && this.#page.render(data),
      ),
    );
  }

  #alarm(error, data) {
    const since = data ? ` What follows is from ${clock(this.#updated)} UTC.` : "";
    return h("p", { class: "alarm", role: "alert" }, sentence(error.message), since);
  }

  #tokenForm(error) {
    const enter = async (event) => {
      event.preventDefault();
      try {
        await this.signIn(event.target.token.value.trim());
        await this.refresh();
      } catch (failure) {
        this.#error = { refused: true, typed: true, message: failure.message };
        this.render();
      }
    };
    const tried = error.typed || error.status === 403 || token.get();
    const form = h(
      "form",
      { onsubmit: enter },
      h(
        "p",
        { class: "wide muted" },
        "This broker shows its state only to a token. ",
        h("code", {}, "pilot-broker token create"),
        " makes one.",
      ),
      tokenField(),
      buttons(h("button", { class: "primary" }, "Open")),
      h("output", { class: "wide error" }, tried && sentence(error.message)),
    );
    return h("div", { class: "sign-in" }, card("A token is needed", null, form));
  }
}

const app = new App();
addEventListener("hashchange", async () => {
  await app.navigate();
  scrollTo(0, 0);
  document.querySelector("h1")?.focus({ preventScroll: true });
});
document.addEventListener("visibilitychange", () => app.wake());
addEventListener("keydown", (event) => {
  const search = document.querySelector("#search");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.select();
  }
});
if (token.get()) app.caller = await get("whoami").catch(() => null);
app.navigate();
