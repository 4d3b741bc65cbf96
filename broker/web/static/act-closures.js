// Pausing, draining, resuming, and downtimes.

import { call } from "./api.js";
import { at, gist, inWords, showChange } from "./changes.js";
import { checkbox, everyField, input, lastsField, reasonField, select, timeField, timeOf } from "./forms.js";

const RUNNING = {
  "": "Leave them",
  retire: "Retire them: glideins finish their payloads and start none; at the deadline the rest are removed",
  running: "Remove them too, and held ones",
};

const change = (target, title, action) => ({
  title,
  verb: title,
  on: inWords(target),
  gist,
  show: showChange,
  ...action,
});

export const pause = (target) =>
  change(target, "Pause", {
    about: "Stops submission. Pilots stay in their queues.",
    fields: () => [lastsField(), reasonField()],
    eager: true,
    send: (values, { dry_run }) => call("POST /pause", { ...target, dry_run }, values),
  });

export const drain = (target) =>
  change(target, "Drain", {
    about: "Stops submission, and removes idle pilots for as long as it stands.",
    fields: (_, { started }) => [
      select("Running pilots", "started", RUNNING, { wide: true }),
      lastsField(),
      started === "retire" && input("Deadline", "deadline", { placeholder: "none", hint: "6h or 2031-03-01 08:00" }),
      reasonField(),
    ],
    danger: true,
    eager: true,
    send({ started, deadline, ...terms }, { dry_run }) {
      const body = { running: started === "running", retire: started === "retire", ...terms };
      body.deadline = /^\+|^\d{4}-/.test(deadline) ? timeOf(deadline) : deadline;
      return call("POST /drain", { ...target, dry_run }, body);
    },
  });

export const resume = (target) =>
  change(target, "Resume", {
    about: "Lifts the pauses, drains and begun downtimes of exactly these scopes.",
    fields: reasonField,
    eager: true,
    send: (values, { dry_run }) => call("POST /resume", { ...target, dry_run }, values),
    show: (reply) => showChange(reply, { stillClosed: true }),
  });

export const downtime = (target) =>
  change(target, "Schedule a downtime", {
    about: "Stops submission between two times, or at the same hours again and again. It removes no pilot.",
    fields: () => [
      timeField("Start", "start", "now"),
      timeField("End", "until", "never"),
      input("Or length", "ttl", { hint: "30m, 2h, 1d" }),
      everyField(),
      checkbox("Drain ahead: send no pilot that would run into it, and retire glideins", "drain_ahead"),
      reasonField(),
    ],
    verb: "Schedule",
    send({ start, until, drain_ahead, ...terms }, { dry_run }) {
      const body = { start: timeOf(start), until: timeOf(until), drain_ahead: Boolean(drain_ahead), ...terms };
      return call("POST /downtime", { ...target, dry_run }, body);
    },
  });

export const cancelDowntimes = (target, one) =>
  change(target, one ? "Cancel one downtime" : "Cancel all downtimes", {
    about: "A downtime that the configuration gives ends only by an edit. One that a feed announces is overruled.",
    fields: reasonField,
    verb: one ? "Lift it" : "Lift them",
    eager: true,
    send: (values, { dry_run }) => call("DELETE /downtime", { ...target, ...values, ...one, dry_run }),
  });

export const lift = ({ kind, scope, start, every }) =>
  kind === "downtime" ? cancelDowntimes(at(scope), { start, every: every ?? "none" }) : resume(at(scope));
